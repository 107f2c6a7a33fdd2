"""Time `predict` beside MONAI's SliceInferer and ONNX Runtime, on the inputs of commands.py.

"shell" is a new process, "files" the same work without the imports, and "arrays" a loaded model
on arrays in memory. All contenders have the same weights. They are untrained, which leaves many
pixels near a tie, so that rounding shows in the masks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import prediction_peers as peers
import torch

import normsweep
from normsweep.deployment.model_file import ModelMember, read_model, write_model
from normsweep.deployment.onnx_export import import_onnx_runtime, write_onnx
from normsweep.training.model_factory import build_network
from normsweep.utils.cgroups import count_usable_cpus

sys.path.insert(0, str(Path(__file__).parents[1]))
from commands import SIZES, SWEEP, write_inputs
from threshold_models import write_threshold_model

BATCH_PIXELS = (2**14, 2**16, 2**18)  # each peer is timed with the fastest of these
INTERFACES = "shell", "files", "arrays"


def write_models(directory, shape, slice_count, side):
    card = {"norm": "in", "intensity": "percentile", "canvas": [side, side], "slice_axis": 2}
    card |= {"fewest_slices": slice_count, "most_slices": slice_count, "batch_size": 1}
    path = write_threshold_model(directory / "model", **card, **shape)
    model = read_model(path, trust_code=False)
    weights = build_network(model.card.architecture, seed=0).state_dict()
    write_model(model := replace(model, members=(ModelMember(weights, {}, "percentile"),)))
    write_onnx(model, directory / "model.onnx")
    torch.save(weights, directory / "weights.pt")
    (directory / "network.json").write_text(json.dumps(shape))


def measure_seconds(function):
    """Wall-clock and CPU seconds, child processes included."""

    def read_clocks():
        return np.array([time.perf_counter(), time.process_time() + sum(os.times()[2:4])])

    started = read_clocks()
    function()
    return read_clocks() - started


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def create_own_calls(directory, source, volumes, cpus):
    """One for each of INTERFACES."""
    paths = directory / "model", source, directory / "normsweep"
    limits = {"cpus": cpus, "gpus": 0}
    predictor = normsweep.load_model(paths[0], **limits)
    options = "--overwrite", "--cpus", cpus, "--gpus", 0
    return (
        partial(run_python, "-m", "normsweep", "predict", *paths, *options),
        partial(normsweep.predict, *paths, **limits, overwrite=True, quiet=True),
        lambda: [predictor.predict(volume) for volume in volumes],
    )


def create_peer_calls(peer, directory, source, volumes, cpus):
    side = len(volumes[0])
    segment_volume = partial(peers.segment_volume, peers.PEERS[peer](directory, cpus, side))

    def time_batch_size(batch_size):
        segment_sample = partial(segment_volume, batch_size, volumes[0][..., :6])
        return min(measure_seconds(segment_sample)[0] for _ in range(2))

    batch_size = min({max(1, count // side**2) for count in BATCH_PIXELS}, key=time_batch_size)
    arguments = peer, directory, source, directory / peer, cpus, side, batch_size
    return (
        partial(run_python, peers.__file__, *arguments),
        partial(peers.predict_files, *arguments),
        lambda: [segment_volume(batch_size, volume) for volume in volumes],
    )


def read_volumes(directory):
    return [np.asarray(nibabel.load(path).dataobj) for path in sorted(directory.iterdir())]


def compare_contenders(directory, size, options):
    volume_count, slice_count, side, _ = SIZES[size]
    if size == "large":
        volume_count = options.volumes
    write_inputs(directory, volume_count, slice_count, side, SIZES["small"][3])
    shape = {"levels": options.levels, "features": options.features}
    write_models(directory, shape, slice_count, side)
    source = directory / "scans" / "images"
    arguments = directory, source, read_volumes(source), options.cpus
    calls = {"normsweep": create_own_calls(*arguments)}
    calls |= {peer: create_peer_calls(peer, *arguments) for peer in peers.PEERS}
    seconds = defaultdict(list)
    for interface in options.interfaces:
        is_short = size == "small" and interface != "shell"
        for name in [*calls] * options.repeats * (5 if is_short else 1):
            call = calls[name][INTERFACES.index(interface)]
            time.sleep(0.2)  # the previous contender's threads spin after its last call
            seconds[name, interface].append(measure_seconds(call))
    print(f"\n{volume_count} volumes of {slice_count}x{side}x{side}, {shape}, {options.cpus} CPUs")
    print(f"{'':8}{'':24}{'seconds':>9}{'ratio':>7}{'CPU':>9}{'ratio':>7}{'differing pixels':>18}")
    for (name, interface), times in seconds.items():
        medians = np.median(times, axis=0)
        ratios = medians / np.median(seconds["normsweep", interface], axis=0)
        cells = "".join(f"{t:9.3f}{ratio:7.2f}" for t, ratio in zip(medians, ratios, strict=True))
        if interface != "arrays":
            masks = read_volumes(directory / name), read_volumes(directory / "normsweep")
            cells += f"{np.not_equal(*masks).mean():18.1e}"
        print(f"{interface:8}{name:24}{cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="small|large")
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--volumes", type=int, default=SIZES["large"][0], help="of `large`")
    parser.add_argument("--levels", type=int, default=SWEEP["model"]["levels"])
    parser.add_argument("--features", type=int, default=SWEEP["model"]["features"])
    parser.add_argument("--cpus", type=int, default=count_usable_cpus())
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    options = parser.parse_args()
    import_onnx_runtime()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as directory:
            compare_contenders(Path(directory), size, options)


if __name__ == "__main__":
    main()
