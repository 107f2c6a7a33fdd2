# An on-demand head on AWS, and spot GPU workers that come with a sweep and go after it.
# Deploy examples/cluster-aws-access.yaml, fill in the marked values, then, in the checkout's top folder:
#
#   ray up examples/cluster-aws.yaml
#   normsweep run sweep.yaml --cluster examples/cluster-aws.yaml
#   ray down examples/cluster-aws.yaml
#
# It has been tried only against a mock of AWS: see docs/cluster.md.
cluster_name: normsweep # the head's rights end at instances with this name
max_workers: 8
upscaling_speed: 100
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # terminate them: a stopped node keeps its disk, scans included

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/KEY.pem # fill in. Ray copies it to the head, so make one for this alone

auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs no trials
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: normsweep-head} # or Ray would grant all of EC2 and S3
      <<: &every_node
        KeyName: KEY # fill in: the EC2 key pair
        # Fill in from the stack's output. Without one, Ray would open port 22 to the world.
        SecurityGroupIds: [SECURITY_GROUP]
        # The latest Deep Learning Base AMI: Ubuntu 24.04 with the NVIDIA driver.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {} # Ray looks them up
    node_config:
      InstanceType: g5.xlarge # one A10G of 24 GB
      InstanceMarketOptions: {MarketType: spot}
      <<: *every_node

# The rest is as in cluster.yaml, which gives the reasons, but for the commented commands.
file_mounts:
  ~/.normsweep/source/sweep: sweep
  ~/.normsweep/source/models: models
  ~/.normsweep/source/datasets: datasets
  ~/.normsweep/source/pyproject.toml: pyproject.toml
  ~/.normsweep/source/constraints.txt: constraints.txt
  ~/.normsweep/source/.python-version: .python-version
  ~/.normsweep/source/scripts/install.sh: scripts/install.sh
  ~/.normsweep/source/README.md: README.md
rsync_exclude: ["*[!a-z]*/", "+ */", "+ *.py", "+ *.pyi", "+ *.jinja", "+ py.typed", "+ .code-only"]
rsync_filter: [.code-only]

setup_commands:
  # A new instance often holds apt's locks. DPkg::Lock::Timeout covers only dpkg's, not those of
  # the package lists and the archive, so retry.
  - >-
    sudo timeout 600 sh -c 'until apt-get update -qq &&
    apt-get -o DPkg::Lock::Timeout=600 install -qq python3-venv; do sleep 2; done'
  - >-
    cd ~/.normsweep/source && rm -rf build &&
    bash scripts/install.sh ~/.normsweep/venv "$(cat .python-version)"
    --constraint constraints.txt --reinstall-package normsweep . pip
  - mkdir -p ~/.normsweep/bin && ln -sf ../venv/bin/ray ~/.normsweep/bin/ray
  - grep -qs '.normsweep/bin' ~/.bashrc || printf '\n%s\n' 'PATH=$PATH:~/.normsweep/bin' >> ~/.bashrc

# The autoscaler imports boto3 from the venv that runs Ray. Ray's default uses the system's pip.
head_setup_commands:
  - >-
    cd ~/.normsweep/source &&
    bash scripts/install.sh ~/.normsweep/venv "$(cat .python-version)"
    --constraint constraints.txt '.[aws]'

head_start_ray_commands:
  - ~/.normsweep/venv/bin/ray stop
  - >-
    export RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none:
    RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor;
    ulimit -n "$(ulimit -Hn)";
    ~/.normsweep/venv/bin/ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/.normsweep/venv/bin/ray stop
  - >-
    export RAY_USAGE_STATS_ENABLED=0 RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor;
    ulimit -n "$(ulimit -Hn)";
    ~/.normsweep/venv/bin/ray start --address=$RAY_HEAD_IP:6379
  - ~/.normsweep/venv/bin/python -P -m normsweep.cluster.watchdog $RAY_HEAD_IP:6379
