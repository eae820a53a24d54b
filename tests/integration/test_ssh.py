"""SSHJob through a real sshd on each of three hosts, which are network namespaces."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from job_demo import PATIENCE_S, namespaces, train_through_a_loss, wait_until

pytestmark = pytest.mark.timeout(400)


class Logins:
    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.env = os.environ | {"MONARCH_KEY_FILE": str(folder / "home" / "key")}
        for name in "host", "user":
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(command, check=True)
        (folder / "known").write_text("host* " + (folder / "host.pub").read_text())
        (folder / "config").write_text(
            f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n"
            "Host alias\n  HostName host1\n"
        )
        settings = [f"HostKey={folder}/host", f"AuthorizedKeysFile={folder}/user.pub"]
        settings += ["StrictModes=no", "PidFile=none", "UsePAM=no"]
        for host in network.hosts:
            host.run("sh", "-c", "mount -t tmpfs tmpfs /run && mkdir /run/sshd")
            host.start(["/usr/sbin/sshd", "-D", "-f", "/dev/null", *(f"-o{s}" for s in settings)])
            wait_until(host.listening_ports)

    def source(self, hosts, python=sys.executable, then=""):
        return textwrap.dedent(f"""
            from monarch.actor import *
            from monarch.job import SSHJob
            job = SSHJob({python!r}, ["-F", "{self.folder}/config"])
            job.add_mesh("trainers", {hosts})
        """) + textwrap.dedent(then)

    def run(self, source, status=0):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-c", source]
        process = self.network.controller.start(command, self.folder, env=self.env, **pipes)
        output = process.communicate(timeout=PATIENCE_S)[0]
        assert process.returncode == status, output
        return output

    def ours(self):
        """The command line and environment of each process but sshd."""
        found = []
        for namespace in self.network.controller, *self.network.hosts:
            for pid in namespace.pids():
                with contextlib.suppress(OSError):
                    files = (Path(f"/proc/{pid}/{part}") for part in ("cmdline", "environ"))
                    found.append("".join(file.read_text() for file in files))
        return [each for each in found if not each.startswith("sshd")]


@pytest.fixture
def logins(tmp_path):
    assert os.path.exists("/usr/sbin/sshd"), "install openssh-server"
    with namespaces.network(3) as network:
        logins = Logins(network, tmp_path)
        yield logins
        wait_until(lambda: not logins.ours(), 15)
        assert not [*tmp_path.glob("home/jobs/*")]


def test_the_demo_trains_through_the_loss_of_a_machine(logins, tmp_path):
    network = logins.network
    source = logins.source(["host0", "host1"], then="job.add_spares(['host2'])")
    output = train_through_a_loss(
        network.controller, tmp_path, source, network.hosts[0].kill, logins.env
    )
    assert "tcp://host2:22222 takes the place of host 0" in output
    logins.run("from monarch.job import job_load; job_load().kill()")


def test_a_job_outlives_its_script_and_shows_its_key_nowhere(logins, tmp_path):
    python = tmp_path / "a $(b) 'c'" / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho a banner\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    then = """
        import os
        class Where(Actor):
            @endpoint
            def name(self):
                return os.uname().nodename
        actors = job.state().trainers.spawn_procs().spawn("where", Where)
        key = (job._adopted or job)._key_text.decode()
        print(*actors.name.call().get().values(), job.apply_id, key)
    """
    source = logins.source(["root@host0", "alias"], str(python), then)
    first, second = (logins.run(source).split() for _ in range(2))
    assert first == second and first[:2] == ["host0", "host1"]
    seen = logins.ours() + [log.read_text() for log in tmp_path.glob("home/jobs/*/*")]
    assert len(seen) > 6 and not any(first[3] in each for each in seen)
    logins.run("from monarch.job import job_load; job_load().kill()")


@pytest.mark.parametrize(
    ("hosts", "python", "cause"),
    [
        (["host0", "controller"], sys.executable, "Connection refused"),
        (["host0", "host1"], "/absent/python", "/absent/python: No such file"),
        (["host0", "-oProxyCommand=touch x"], sys.executable, "ProxyCommand=touch x"),
    ],
)
def test_a_failed_start_names_its_cause_and_leaves_nothing(logins, tmp_path, hosts, python, cause):
    assert cause in logins.run(logins.source(hosts, python, "job.state()"), status=1)
    assert not (tmp_path / "x").exists()
