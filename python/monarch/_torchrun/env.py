"""The environment variables that torchrun gives a rank."""

import os
import signal
import subprocess
import sys

from monarch._launch.rendezvous import Place
from monarch._torchrun.options import LaunchError, Options

_COUNT_TIMEOUT_S = 300
_COUNTERS = {"gpu": "cuda", "xpu": "xpu", "auto": "accelerator"}


def count_ranks(wanted: str) -> int:
    """Devices are counted in another process, which can initialise whatever it likes."""
    if wanted.isdecimal():
        return int(wanted)
    count = 0
    if wanted in _COUNTERS:
        source = f"from torch import {_COUNTERS[wanted]} as d\n"
        source += "print(d.device_count() if d.is_available() else 0)"
        try:
            output = subprocess.check_output(
                [sys.executable, "-c", source], stdin=subprocess.DEVNULL, timeout=_COUNT_TIMEOUT_S
            )
        except subprocess.SubprocessError:
            raise LaunchError(f"--nproc-per-node={wanted}: torch could not count them") from None
        count = int(output.split()[-1])
    if not count and wanted not in ("cpu", "auto"):
        raise LaunchError(f"--nproc-per-node={wanted}: torch finds none on {os.uname().nodename}")
    return count or len(os.sched_getaffinity(0))


def of_node(options: Options, count: int) -> dict[str, str]:
    """The whole environment, but for what a round or a rank adds."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if count > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if options.virtual_local_rank and len(_visible_gpus(count)) < count:
        raise LaunchError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES has under {count} GPUs")
    names = ",".join(signal.Signals(number).name for number in options.signals)
    return {
        **defaults,
        **os.environ,
        "LOCAL_WORLD_SIZE": str(count),
        "ROLE_NAME": options.role,
        "TORCHELASTIC_RUN_ID": options.rendezvous.run_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": names,
    }


def of_rank(options: Options, place: Place, local_rank: int, error_file: str) -> dict[str, str]:
    variables: dict[str, object] = {
        "RANK": place.first_rank + local_rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": place.world_size,
        "GROUP_RANK": place.group_rank,
        "GROUP_WORLD_SIZE": place.groups,
        "ROLE_RANK": place.first_role_rank + local_rank,
        "ROLE_WORLD_SIZE": place.role_world_size,
        "MASTER_ADDR": place.master_address,
        "MASTER_PORT": place.master_port,
        "TORCHELASTIC_RESTART_COUNT": place.restarts,
        "TORCHELASTIC_MAX_RESTARTS": place.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": place.has_store,
        "TORCHELASTIC_ERROR_FILE": error_file,
    }
    if options.virtual_local_rank:
        gpu = _visible_gpus(local_rank + 1)[local_rank]
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": gpu}
    return {name: str(value) for name, value in variables.items()}


def _visible_gpus(count: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [gpu.strip() for gpu in listed.split(",")]
