"""Runs on a lab machine: Ray's own AWS code on the example files, against moto on loopback.

`aws_trial.py report` creates and terminates both node types, and writes report.json.
`aws_trial.py head` creates the head instance, and writes the files that `ray up` leaves on it.
"""

import json
import shutil
import sys
from pathlib import Path

import boto3
import yaml
from ray.autoscaler._private.commands import _bootstrap_config
from ray.autoscaler._private.providers import _get_node_provider

from normsweep.cluster.cluster_file import parse_expected_cluster, read_login

EXAMPLES, CLUSTER_FILE = Path("checkout/examples"), Path("aws.yaml")


def deploy_stack():
    """Returns the example's config, filled in from the stack and bootstrapped by Ray."""
    stack = boto3.resource("cloudformation").create_stack(
        StackName="normsweep",
        TemplateBody=(EXAMPLES / "cluster-aws-access.yaml").read_text(),
        Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": "192.0.2.7/32"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    key_pair = boto3.client("ec2").create_key_pair(KeyName="mine")
    Path(".ssh/mine.pem").write_text(key_pair["KeyMaterial"])
    text = (EXAMPLES / "cluster-aws.yaml").read_text().replace("KEY", "mine")
    CLUSTER_FILE.write_text(text.replace("SECURITY_GROUP", stack.outputs[0]["OutputValue"]))
    return _bootstrap_config(yaml.safe_load(CLUSTER_FILE.read_text()), no_config_cache=True)


def create_node(config, provider, name, kind):
    tags = {"ray-node-type": kind, "ray-user-node-type": name, "ray-node-status": "up-to-date"}
    provider.create_node(config["available_node_types"][name]["node_config"], tags, 1)


def write_report(config, provider):
    create_node(config, provider, "gpu", "worker")
    ec2, iam = boto3.client("ec2"), boto3.client("iam")
    reservations = ec2.describe_instances()["Reservations"]
    [role] = iam.list_roles()["Roles"]
    report = {
        "instances": {i["InstanceType"]: i for group in reservations for i in group["Instances"]},
        "groups": ec2.describe_security_groups()["SecurityGroups"],
        "managed": iam.list_attached_role_policies(RoleName=role["RoleName"])["AttachedPolicies"],
        "policy": iam.get_role_policy(RoleName=role["RoleName"], PolicyName="scale-workers"),
        "expected": parse_expected_cluster(config).model_dump(),
        "head": read_login(CLUSTER_FILE).host,
    }
    provider.terminate_nodes(provider.non_terminated_nodes({}))
    report["states"] = [i.state["Name"] for i in boto3.resource("ec2").instances.all()]
    Path("report.json").write_text(json.dumps(report, default=str))


def write_head_files(config):
    for target, source in config["file_mounts"].items():
        source, target = Path("checkout", source), Path(target).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    config["file_mounts"] = {target: target for target in config["file_mounts"]}
    config["provider"]["disable_node_updaters"] = True  # mock instances have no sshd
    Path("ray_bootstrap_config.yaml").write_text(json.dumps(config))


def main(mode):
    config = deploy_stack()
    provider = _get_node_provider(config["provider"], config["cluster_name"])
    create_node(config, provider, "head", "head")
    if mode == "head":
        write_head_files(config)
    else:
        write_report(config, provider)


if __name__ == "__main__":
    main(sys.argv[1])
