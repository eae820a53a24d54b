"""This module runs a torchrun command line on this machine's procs."""

import functools
import os
import signal
from collections.abc import Sequence

from monarch._base import cpu_threads
from monarch._runtime import process
from monarch._torchrun import devices, env
from monarch._torchrun.errors import LaunchError
from monarch.actor import Actor, MeshFailure, endpoint, this_host, this_proc
from monarch.job._local import LocalJob
from monarch.spmd import SPMDActor

__all__ = ["SPMDJob", "serve"]

_ELSEWHERE = "for other machines, use `monarch run`, or put SPMDActor on a job's hosts"


class SPMDJob(LocalJob):
    """This job runs a script on several ranks of this machine. Its one mesh is `workers`."""

    def __init__(
        self, script_args: list[str], nproc_per_node: int, master_addr: str, master_port: int | None
    ) -> None:
        super().__init__(["workers"])
        self._arguments = script_args
        self._count = nproc_per_node
        self._master = master_addr, master_port

    def run_spmd(self) -> None:
        """Runs the script to its end. If a rank fails, the others get SIGTERM, and it raises."""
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
    """This actor owns the ranks, so that a rank's death fails `run_spmd` and not the program."""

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
    env.export_run_without_restarts()


def serve(
    appdef: Sequence[str], scheduler: str = "local_cwd", scheduler_cfg: object = None
) -> SPMDJob:
    """Takes a torchrun command for one node, as a list, with or without the word `torchrun`."""
    from monarch._torchrun import flags  # it imports click, which the procs do not need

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
    try:
        command = flags.parse_single_node(words)
    except ValueError as error:
        raise ValueError(
            f"serve cannot use these torchrun arguments ({error}): try `monarch run`"
        ) from None
    if command.nnodes not in ("1", "1:1"):
        raise ValueError(f"serve runs one node, not --nnodes={command.nnodes}: {_ELSEWHERE}")
    try:
        count = devices.count_ranks(command.nproc_per_node)
    except LaunchError as error:
        raise ValueError(str(error)) from None
    job = SPMDJob(command.script_args, count, command.master_address, command.master_port)
    job.apply()
    return job
