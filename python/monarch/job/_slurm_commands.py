"""This module runs Slurm's own commands, and quotes text for its scripts."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

_TIMEOUT_S = 120
_FIELDS = "JobID", "State", "RestartCnt", "NodeList", "Reason"
_OVER = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
# These variables would filter Slurm's answers, or give a new job the shape of the submitting one.
_HIDDEN = re.compile("SQUEUE_|SINFO_|SCANCEL_|SLURM_(?!CONF|JWT)|MONARCH_(BATCH_JOB|JOB_STATE)")


class SlurmError(RuntimeError):
    """One of Slurm's commands has failed."""


class Allocation(NamedTuple):
    """This is one Slurm job, as `squeue` describes it."""

    id: str
    state: str
    requeues: str
    node_list: str
    reason: str

    @property
    def is_over(self) -> bool:
        return self.state in _OVER.split()


def run(*command: str, job_id: str = "", script: str = "") -> str:
    """Returns a command's output. `job_id` is from `sbatch --parsable`, so may name a cluster."""
    if cluster := job_id.partition(";")[2]:
        command = command[0], f"--clusters={cluster}", *command[1:]
    try:
        result = subprocess.run(
            command,
            input=script,
            env={name: text for name, text in os.environ.items() if not _HIDDEN.match(name)},
            capture_output=True,
            errors="surrogateescape",
            timeout=_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C would lose sbatch's answer
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH: run this on a login node") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {_TIMEOUT_S} s") from None
    if result.returncode != 0:
        raise SlurmError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def number(job_id: str) -> str:
    """Returns a job's id without the name of its cluster."""
    return job_id.partition(";")[0]


def submit(script: str) -> str:
    answer = run("sbatch", "--parsable", script=script)
    if not (found := re.search(r"\b\d+(;\S+)?$", answer.strip())):
        raise SlurmError(f"sbatch gave no job id, but {answer!r}")
    return found[0]


def look_up(job_ids: Sequence[str]) -> list[Allocation]:
    """Describes the jobs in their order, without those that Slurm has forgotten."""
    jobs, fields = ",".join(map(number, job_ids)), ",".join(f"{name}:|" for name in _FIELDS)
    try:
        table = run("squeue", "-h", "--states=all", "--jobs", jobs, "-O", fields, job_id=job_ids[0])
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        return []
    rows = [line.split("|")[: len(_FIELDS)] for line in table.splitlines() if "|" in line]
    found = {row[0].strip(): Allocation(*map(str.strip, row)) for row in rows}
    return [found[number(each)] for each in job_ids if number(each) in found]


def addresses(node_list: str, job_id: str) -> dict[str, str]:
    """Returns the address that Slurm itself dials for each node, in the nodes' order."""
    if not node_list:
        return {}
    names = run("scontrol", "show", "hostnames", node_list).split()
    table = run("sinfo", "-h", "--all", "-N", "-n", node_list, "-o", "%N %o", job_id=job_id)
    known = dict(line.split() for line in table.splitlines() if len(line.split()) == 2)
    return {name: known.get(name, name) for name in names}


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids:
        run("scancel", "--quiet", *map(number, job_ids), job_id=job_ids[0])


def quoted(value: object) -> str:
    """Quotes a value as one word of an #SBATCH line."""
    text = one_line(str(value))
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} holds a line break or a control character, which Slurm cannot")
    return text
