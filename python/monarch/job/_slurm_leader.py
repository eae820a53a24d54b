"""This program is a Slurm job's batch process, which runs the workers and the client script.

python -m monarch.job._slurm_leader CONFIG_AS_JSON srun ...
"""

import contextlib
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from monarch._base.say import say
from monarch._runtime.preemption import BATCH_VARIABLE
from monarch.job import _node, _slurm_commands, _slurm_nodes
from monarch.job._job import ENCLOSING_VARIABLE

STATE_FILE = "job.pkl"
_POLL_S = 2
_ASK_SLURM_S = 60


@dataclass
class LeaderConfig:
    """This is what the batch process is to do.

    Queued batch scripts hold it as JSON, so the names of its fields must stay.
    """

    folder: str
    #: The number of hosts, without spares.
    hosts: int
    client: list[str] | None = None
    persists: bool = True
    requeues: int = 0
    #: If this job replaces a lost node, the id of the job that has lost it.
    serves: str | None = None


def lead(config: LeaderConfig, srun: list[str]) -> int:
    if not os.path.isdir(config.folder):
        say(
            f"{config.folder} is not on this node. The job has been killed, or else that folder is "
            "not shared: set MONARCH_KEY_FILE to a path that all nodes see"
        )
        return 1
    received_signals: set[int] = set()
    client: subprocess.Popen[bytes] | None = None

    def on_signal(number: int, frame: object) -> None:
        received_signals.add(number)
        if client and number == signal.SIGUSR1:  # SIGTERM goes to every process anyway
            client.send_signal(number)

    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, on_signal)
    step = subprocess.Popen(srun, stdin=subprocess.DEVNULL)
    status = None
    if config.client:
        variables = {
            BATCH_VARIABLE: "1",
            ENCLOSING_VARIABLE: os.path.join(config.folder, STATE_FILE),
        }
        job_id = os.environ["SLURM_JOB_ID"]
        client = subprocess.Popen(config.client, env=os.environ | variables)
        status = _status_of(client)
        if status == 128 + signal.SIGUSR1 and signal.SIGUSR1 in received_signals:
            if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < config.requeues:
                _slurm_commands.run("scontrol", "requeue", job_id)
            else:
                say(f"the job has run out of time. `scontrol requeue {job_id}` starts it again")
    if status is None or (config.persists and not received_signals):
        status = _serve(config, step)
    if not config.serves:
        with contextlib.suppress(_slurm_commands.SlurmError):
            _slurm_commands.cancel(_slurm_nodes.extra_jobs(config.folder))
        if status == 0 and not received_signals:  # in any other case the job may be requeued
            shutil.rmtree(config.folder, ignore_errors=True)
    return status


def _serve(config: LeaderConfig, step: subprocess.Popen[bytes]) -> int:
    """Waits until the workers have ended or only spares are left, and returns the exit status."""
    asked_at = 0.0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(_POLL_S)
        if not config.serves:
            attempts = glob.glob(_node.attempt_folder(glob.escape(config.folder), "*", "*"))
            states = [
                state for each in attempts for state in _slurm_nodes.read_nodes(each).values()
            ]
            if states.count(_node.RETIRED) >= config.hosts:
                return 0
        elif time.monotonic() > asked_at + _ASK_SLURM_S:
            asked_at = time.monotonic()
            with contextlib.suppress(_slurm_commands.SlurmError):
                if all(main.is_over for main in _slurm_commands.look_up([config.serves])):
                    return 0
        if step.returncode is not None:
            return _status_of(step)


def _status_of(process: subprocess.Popen[bytes]) -> int:
    status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(lead(LeaderConfig(**json.loads(sys.argv[1])), sys.argv[2:]))
