"""Checkpoints on a real S3 server, SeaweedFS, are whole or absent after a kill in mid-write."""

import json
import os
import subprocess
import sys

import conda_forge
import pytest
import s3_job
import torch
from environments import ROOT
from job_demo import namespaces, wait_until
from safetensors.torch import load_file

pytestmark = pytest.mark.timeout(600)
URL = "s3://bucket/run"
KEY, SECRET = "test-key", "test-secret"
CLIENT = "import json, time, s3fs; s3 = s3fs.S3FileSystem(use_listings_cache=False)\n"
#: It ends when one save is whole, and a later one has a rank's file but no manifest.
WAIT_FOR_A_SAVE_IN_PROGRESS = """
while True:
    names = s3.find("bucket/run")
    whole = {each.split("/")[2] for each in names if each.endswith("/monarch.json")}
    begun = {each.split("/")[2] for each in names if "/data-" in each}
    uploads = [each["Key"].split("/")[1] for each in s3.list_multipart_uploads("bucket")]
    if whole and (begun - whole) & {*uploads}:
        break
"""


class Server:
    """The server is on one host of a network, and its clients are on another."""

    def __init__(self, network, folder):
        self.host, address = network.controller, network.hosts[0].address
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.env = {k: v for k, v in inherited.items() if not k.startswith("AWS_")} | {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{address}:8333",
            "HOME": str(folder),
            "MONARCH_KEY_FILE": str(folder / "key"),
        }

    def start(self, *arguments, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return self.host.start([sys.executable, *map(str, arguments)], env=self.env | env, **pipes)

    def run(self, *arguments):
        output, errors = (process := self.start(*arguments)).communicate()
        assert process.returncode == 0, errors
        return output

    def files(self):
        return json.loads(self.run("-c", CLIENT + "print(json.dumps(s3.find('bucket/run')))"))


@pytest.fixture
def server(tmp_path):
    weed = conda_forge.install(ROOT / "build/seaweedfs", "weed", "seaweedfs")
    # For an administrator of all buckets, this server would make a missing one.
    user = {"credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin:bucket"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [{"name": "test", **user}]}))
    with namespaces.network(hosts=1) as network, (tmp_path / "weed.log").open("w") as log:
        host, server = network.hosts[0], Server(network, tmp_path)
        options = f"-ip={host.address}", "-dir=.", "-volume.max=100", "-master.telemetry=false"
        command = [str(weed), "server", *options, "-s3", "-s3.config=s3.json"]
        # Keys in its environment would be those of such an administrator.
        env = {name: value for name, value in server.env.items() if "ACCESS_KEY" not in name}
        host.start(command, tmp_path, stdout=log, stderr=log, env=env)
        wait_until(lambda: 8333 in host.listening_ports())
        server.run("-c", CLIENT + "s3.mkdir('bucket'); s3.pipe('bucket/run/notes.txt', b'mine')")
        yield server


def test_a_run_goes_on_after_a_kill_in_mid_write_and_exports(server, tmp_path):
    server.start(s3_job.__file__, URL, 2, 1000)
    server.run("-c", CLIENT + WAIT_FOR_A_SAVE_IN_PROGRESS)
    server.host.kill()
    left = server.files()
    whole = max(each.split("/")[2] for each in left if each.endswith("/monarch.json"))
    saved = int(whole.removeprefix("step-"))
    assert any(each.split("/")[2] > whole for each in left)

    last = saved + 3
    assert json.loads(server.run(s3_job.__file__, URL, 3, last)) == [*range(saved + 1, last + 1)]
    files = server.files()
    folders = {"/".join(each.split("/")[2:4]) for each in files if "/data-" in each}
    assert sorted(int(each[5:13]) for each in folders) == [last - 1, last]
    assert "bucket/run/notes.txt" in files
    server.run("-m", "monarch", "export", URL, tmp_path / "model.safetensors")
    exported, expected = load_file(tmp_path / "model.safetensors"), s3_job.weights_alone(last)
    torch.testing.assert_close(exported, dict(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("url", "secret", "words"),
    [("s3://bucket/run", "wrong", "signature"), ("s3://absent/run", SECRET, "s3://absent/run")],
)
def test_a_place_that_cannot_be_written_is_refused_before_training(server, url, secret, words):
    job = server.start(s3_job.__file__, url, 1, 1, AWS_SECRET_ACCESS_KEY=secret)
    output, errors = job.communicate()
    assert job.returncode and not output and words in errors.splitlines()[-1], errors
