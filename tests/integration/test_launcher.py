"""launcher.yaml, roles.yaml and the Dockerfile, put through Ray's own launcher with stand-ins for AWS and Docker."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from places import ROOT

DOCKERFILE = (ROOT / "cluster" / "Dockerfile").read_text()


@pytest.fixture
def config(monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster" / "launcher.yaml").read_text()))
    validate_config(config)
    return config


class Machine:
    """Stands for SSH to a machine with a GPU, whose Docker has the image. It keeps the commands that it is sent."""

    ssh_user = "ubuntu"

    def __init__(self, cluster_name):
        self.cluster_name, self.commands = cluster_name, []

    def run(self, command, **_):
        self.commands.append(command)
        last_stage = DOCKERFILE.split("\nFROM ")[-1]
        answers = {
            "command -v docker": "/usr/bin/docker",
            ".Config.Env": json.dumps(re.findall(r"^ENV (\S+)$", last_stage, re.MULTILINE)),
            ".Runtimes": "nvidia-container-runtime",
        }
        return next((answer for question, answer in answers.items() if question in command), "").encode()


def test_a_container_has_the_token_and_the_gpus(config):
    from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
    from ray.autoscaler._private.command_runner import DockerCommandRunner

    name = config["cluster_name"]
    unused = dict.fromkeys(["log_prefix", "node_id", "provider", "process_runner", "use_internal_ip"])
    runner = DockerCommandRunner(config["docker"], auth_config=config["auth"], cluster_name=name, **unused)
    runner.ssh_command_runner = machine = Machine(name)
    runner.run_init(as_head=False, file_mounts={AUTH_TOKEN_REMOTE_PATH: "token"}, sync_run_yet=True)

    (started,) = [command.split() for command in machine.commands if command.startswith("docker run")]
    user = re.search(r"useradd --create-home --uid 1000 (\w+)", DOCKERFILE)[1]
    assert any(word.endswith(f":/home/{user}/.ray/auth_token") for word in started)
    assert {"--runtime=nvidia", "NVIDIA_VISIBLE_DEVICES=all"} <= set(started)
    assert not any(command.startswith("docker pull") for command in machine.commands)


def test_each_machine_gets_all_that_the_image_is_built_from(config):
    from ray.autoscaler.sdk import get_docker_host_mount_location

    (build,) = [shlex.split(each) for each in config["initialization_commands"] if each.startswith("docker build")]
    assert build[build.index("--tag") + 1] == config["docker"]["image"]
    there = get_docker_host_mount_location(config["cluster_name"])
    sent = {Path(there + target): Path(source) for target, source in config["file_mounts"].items()}
    context, dockerfile = Path(build[-1]), Path(build[build.index("--file") + 1])
    assert (sent[dockerfile.parent] / dockerfile.name).read_text() == DOCKERFILE
    copied = [name for line in re.findall(r"^COPY (?!--from)(.*)", DOCKERFILE, re.M) for name in line.split()[:-1]]
    assert copied
    for name in copied:
        assert sent[context / name] == Path(name) and Path(name).exists()


@pytest.mark.slow
def test_every_machine_has_a_role_and_keeps_its_image(config):
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto")
    from ray.autoscaler._private.aws.config import bootstrap_aws

    with moto.mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
        boto3.client("cloudformation", config["provider"]["region"]).create_stack(
            StackName="raydata-feed",
            TemplateBody=(ROOT / "cluster" / "roles.yaml").read_text(),
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        iam, roles = boto3.resource("iam"), {}
        for name, kind in bootstrap_aws(config)["available_node_types"].items():
            assert kind["node_config"]["ImageId"].startswith("resolve:ssm:/aws/service/")
            (roles[name],) = iam.InstanceProfile(kind["node_config"]["IamInstanceProfile"]["Name"]).roles
        (policy,) = roles["head"].policies.all()
        statements = yaml.safe_load(str(policy.policy_document))["Statement"]  # moto gives it as text
        allowed = {each["Action"]: each["Resource"] for each in statements}
        assert allowed["iam:PassRole"] == roles["readers"].arn == roles["trainers"].arn
