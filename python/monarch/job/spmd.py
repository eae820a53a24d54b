"""Runs a torchrun command line on this machine's procs."""

import argparse
import functools
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from monarch._base import cpu_threads
from monarch._runtime import process
from monarch.actor import Actor, MeshFailure, endpoint, this_host, this_proc
from monarch.job._local import LocalJob
from monarch.spmd import SPMDActor, _loopback

__all__ = ["SPMDJob", "serve"]

_ELSEWHERE = "for other machines, use `monarch run`, or put SPMDActor on a job's hosts"
# On one node, these change nothing that a script sees.
_RENDEZVOUS = "rdzv-backend", "rdzv-endpoint", "rdzv-id", "node-rank"


class SPMDJob(LocalJob):
    """Its one mesh is `workers`."""

    def __init__(
        self, script_args: list[str], nproc_per_node: int, master_addr: str, master_port: int | None
    ) -> None:
        super().__init__(["workers"])
        self._arguments, self._count = script_args, nproc_per_node
        self._master = master_addr, master_port

    def run_spmd(self) -> None:
        """Blocks. If a rank fails, the others get SIGTERM, and its error is raised."""
        owner = this_proc().spawn("spmd", _Owner, self._count)
        try:
            ranks = owner.ranks.call_one().get()
            address, port = self._master
            port = port or ranks.slice(gpus=0).get_host_port.call_one(None).get()[1]
            for ending in ranks.main.stream(address, port, self._arguments):
                ending.get()
        except BaseException:
            owner.terminate.call_one().get()
            raise
        finally:
            owner.stop().get()


class _Owner(Actor):
    """Keeps a rank's death from ending the program: it is the error of `run_spmd`."""

    def __init__(self, count: int) -> None:
        bootstrap = functools.partial(_resemble_torchrun, count)
        self._procs = this_host().spawn_procs({"gpus": count}, bootstrap, "spmd")

    @endpoint
    def ranks(self) -> SPMDActor:
        return self._procs.spawn("ranks", SPMDActor)

    @endpoint
    def terminate(self) -> None:
        process.current().runtime.signal_procs(self._procs._members, signal.SIGTERM).wait(None)

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True


def _resemble_torchrun(count: int) -> None:
    if count > 1 and cpu_threads.VARIABLE not in cpu_threads.users_environment():
        os.environ[cpu_threads.VARIABLE] = "1"
    os.environ["TORCHELASTIC_RUN_ID"] = "none"
    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["TORCHELASTIC_MAX_RESTARTS"] = "0"


def serve(
    appdef: Sequence[str], scheduler: str = "local_cwd", scheduler_cfg: object = None
) -> SPMDJob:
    """Takes a torchrun command for one node, as a list, with or without the word `torchrun`."""
    if isinstance(appdef, str):
        raise TypeError(f"serve takes a list of words, such as {appdef.split()}")
    if not isinstance(appdef, Sequence):
        raise NotImplementedError(
            f"TorchX is not supported: give torchrun's arguments, or, {_ELSEWHERE}"
        )
    if not scheduler.startswith("local") or scheduler_cfg:
        raise NotImplementedError(f"only local schedulers work, without settings: {_ELSEWHERE}")
    words = [*map(os.fspath, appdef)]
    if words[1:3] == ["-m", "torch.distributed.run"]:
        del words[:3]
    elif words and os.path.basename(words[0]) == "torchrun":
        del words[0]
    options = _Parser().parse_args(words)
    if options.nnodes not in ("1", "1:1"):
        raise ValueError(f"serve runs one node, not --nnodes={options.nnodes}: {_ELSEWHERE}")
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        raise ValueError("these torchrun arguments name no script")
    script_args = ["-m", *script] if options.module else script
    job = SPMDJob(
        script_args, _count(options.nproc_per_node), options.master_addr, options.master_port
    )
    job.apply()
    return job


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        defaults = {"nnodes": "1", "nproc-per-node": "1", "master-addr": _loopback.ADDRESS}
        for name, default in (dict.fromkeys(_RENDEZVOUS) | defaults).items():
            self.add_argument(*{f"--{name}", f"--{name.replace('-', '_')}"}, default=default)
        self.add_argument("--master-port", "--master_port", type=int)
        self.add_argument("--standalone", action="store_true")
        self.add_argument("-m", "--module", action="store_true")
        self.add_argument("script", nargs=argparse.REMAINDER)

    def error(self, message: str) -> NoReturn:
        raise ValueError(
            f"serve cannot use these torchrun arguments ({message}): try `monarch run`"
        )


def _count(text: str) -> int:
    count = int(text) if text.isdecimal() else 0
    if text in ("gpu", "auto"):
        import torch

        count = torch.cuda.device_count()
    if text == "cpu" or (text == "auto" and not count):
        count = len(os.sched_getaffinity(0))
    if not count:
        raise ValueError(f"--nproc-per-node={text} gives no ranks on this machine")
    return count
