"""Run or resume a sweep file in this process, one trial at a time, writing ordinary records."""

import argparse

import normsweep
from normsweep.scheduling.local_runner import run_in_process

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep_file")
    parser.add_argument("--out")
    options = parser.parse_args()
    print(normsweep.run(options.sweep_file, options.out, runner=run_in_process))
