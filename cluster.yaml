# Workstations that you can reach by SSH. Fill in the four marked values, then, in this folder:
#
#   ray up cluster.yaml
#   normsweep run sweep.yaml --cluster cluster.yaml
#   ray down cluster.yaml
#
# Each needs rsync, and a `python3` with venv. uv downloads the Python in .python-version if needed.
# docs/cluster.md has the rest.
cluster_name: normsweep

provider:
  type: local
  # Numeric addresses, such as 192.0.2.7. Debian resolves a machine's own name to its loopback.
  head_ip: HEAD_ADDRESS # fill in
  worker_ips: [WORKER_ADDRESS_1, WORKER_ADDRESS_2] # fill in; the head trains too

auth:
  ssh_user: USER # fill in
  ssh_private_key: ~/.ssh/KEY # fill in. Ray copies it to the head, so make one for this alone

auth_mode: token # `ray up` makes ~/.ray/auth_token if there is none, and gives it to each node
upscaling_speed: 100 # start all workers at once

file_mounts:
  ~/.normsweep/source/sweep: sweep
  ~/.normsweep/source/models: models
  ~/.normsweep/source/datasets: datasets
  ~/.normsweep/source/pyproject.toml: pyproject.toml
  ~/.normsweep/source/constraints.txt: constraints.txt
  ~/.normsweep/source/.python-version: .python-version
  ~/.normsweep/source/scripts/install.sh: scripts/install.sh
  ~/.normsweep/source/README.md: README.md
# Only source files are copied, from directories named in lowercase letters, in case scans were
# put there. Each mount's .code-only excludes the rest: a "*" here would exclude Ray's key and token.
rsync_exclude: ["*[!a-z]*/", "+ */", "+ *.py", "+ *.pyi", "+ *.jinja", "+ py.typed", "+ .code-only"]
rsync_filter: [.code-only]

setup_commands:
  - >-
    cd ~/.normsweep/source && rm -rf build &&
    bash scripts/install.sh ~/.normsweep/venv "$(cat .python-version)"
    --constraint constraints.txt --reinstall-package normsweep . pip
  # `ray down` and `ray exec` call a plain `ray` on the head.
  - mkdir -p ~/.normsweep/bin && ln -sf ../venv/bin/ray ~/.normsweep/bin/ray
  - grep -qs '.normsweep/bin' ~/.bashrc || printf '\n%s\n' 'PATH=$PATH:~/.normsweep/bin' >> ~/.bashrc

# Autoscaler v2 starts one worker too few. Ray sends one report even with usage statistics off, so
# it gets an address that cannot be opened. Its probing of cloud metadata addresses is stopped by
# ~/ray_bootstrap_config.yaml, which `ray up` writes.
head_start_ray_commands:
  - ~/.normsweep/venv/bin/ray stop
  - >-
    export RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none:
    RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor;
    ulimit -n "$(ulimit -Hn)";
    ~/.normsweep/venv/bin/ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

# `ray down` stops the head alone; the watchdog then ends the worker's Ray.
worker_start_ray_commands:
  - ~/.normsweep/venv/bin/ray stop
  - >-
    export RAY_USAGE_STATS_ENABLED=0 RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor;
    ulimit -n "$(ulimit -Hn)";
    ~/.normsweep/venv/bin/ray start --address=$RAY_HEAD_IP:6379
  - ~/.normsweep/venv/bin/python -P -m normsweep.cluster.watchdog $RAY_HEAD_IP:6379
