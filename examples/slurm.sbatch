#!/usr/bin/env bash
# A sweep over a SLURM allocation. With normsweep's environment active:
#
#   sbatch examples/slurm.sbatch sweep.yaml --out runs/lv
#
# Two minutes before the time limit it stops and cleans up. Submit it again to go on.
#SBATCH --job-name=normsweep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
# This script runs on the first node, which is the head. Its SLURM name may not resolve, and Debian
# resolves it to a loopback address. Fall back to the addresses of the node's interfaces.
head_ip=$({ getent ahostsv4 "${nodes[0]}" || true; hostname -I || true; } | tr ' ' '\n' |
    awk '/^[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+$/ && !/^127\./ && !found++')
if [ -z "$head_ip" ]; then
    echo "No non-loopback IPv4 address for head node ${nodes[0]} from getent or hostname -I." >&2
    exit 1
fi
address=$head_ip:$port

# Each node's own disk holds Ray's files and the store. Ray needs the path to be short.
export NORMSWEEP_HOME=/tmp/ns-$SLURM_JOB_ID
export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# Ray sends one report even with usage statistics off, so it gets an address that cannot be opened.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none:

on_each_node() {
    srun --overlap --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" "$@"
}

start_ray() {
    local node=$1
    shift
    # Ray probes cloud metadata addresses unless its home folder has a ray_bootstrap_config.yaml.
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        env PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" HOME="$NORMSWEEP_HOME" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --object-store-memory=2000000000 \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "$@" &
    steps+=($!)
}

# Not `ray stop`, which would also end the Ray of your other jobs on these nodes.
clean_up() {
    trap '' TERM
    for process in ${sweep:-} ${steps[@]+"${steps[@]}"}; do
        kill "$process" 2>/dev/null || true
        wait "$process" || true
    done
    on_each_node rm -rf "$NORMSWEEP_HOME"
}
steps=()
trap clean_up EXIT
trap 'echo "Stopping. Finished trials are kept; submit this again to go on." >&2; exit 143' TERM

on_each_node sh -c 'rm -rf "$0" && mkdir -m 700 "$0" && echo {} > "$0/ray_bootstrap_config.yaml"' \
    "$NORMSWEEP_HOME"
start_ray "${nodes[0]}" --head --node-ip-address="$head_ip" --port="$port" \
    --ray-client-server-port=$((port + 1)) --temp-dir="$NORMSWEEP_HOME" \
    --include-dashboard=false --disable-usage-stats
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done

# `precision: auto` goes by the cards that have joined, so wait for all. Bash handles a signal only
# while it is in `wait`, hence the background.
timeout 600 python - "$address" "${#nodes[@]}" <<'PYTHON' &
import sys, time
import ray

ray.init(sys.argv[1], log_to_driver=False)
while len(ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON
sweep=$!
wait "$sweep" || { echo "Not all nodes have joined Ray; see above." >&2; exit 1; }

normsweep run "$@" --address "$address" &
sweep=$!
wait "$sweep"
