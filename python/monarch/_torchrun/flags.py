"""Turns torchrun's flags into `Options`. What is wrong or not supported is a `ValueError`."""

import math
import os
import re
import signal
from typing import Any

from monarch._settings import store
from monarch._torchrun.options import Logging, Options, Rendezvous, Streams

_RANKS_MAX = 4096
_REFUSED = {
    "run_path": "leave it out, and the script runs as `python` would run it",
    "logs_specs": "use --log-dir, --redirects and --tee",
    "numa_binding": "use --no-python with numactl",
    "event_log_handler": "it records no events",
}
SETTINGS = "join_timeout", "timeout", "last_call_timeout", "is_host"
_SETTINGS_WITHOUT_EFFECT = (
    *("read_timeout", "close_timeout", "heartbeat_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
)
_CHOSEN_BY_A_JOB = (
    *("nnodes", "node_rank", "standalone", "master_addr", "master_port", "local_addr"),
    *("rdzv_backend", "rdzv_endpoint"),
)


def _name(flag: str) -> str:
    return "--" + flag.replace("_", "-")


def refuse(flags: dict[str, Any], typed: list[str], on_job: bool) -> None:
    for flag, advice in _REFUSED.items():
        if flags[flag] and flags[flag] != "null":
            raise ValueError(f"{_name(flag)} is not supported: {advice}")
    if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        raise ValueError("TORCHELASTIC_ENABLE_FILE_TIMER is not supported")
    if flags["module"] and flags["no_python"]:
        raise ValueError("--module needs Python, so it cannot go with --no-python")
    if flags["mesh"] and not on_job:
        raise ValueError("--mesh needs --job")
    for flag in _CHOSEN_BY_A_JOB if on_job else ():
        if flag in typed:
            raise ValueError(f"{_name(flag)} cannot go with --job, whose hosts are the nodes")


def _matching(flags: dict[str, Any], flag: str, pattern: str, form: str) -> str:
    if not re.fullmatch(pattern, value := str(flags[flag]).strip(), re.ASCII):
        raise ValueError(f"{_name(flag)} takes {form}, not {value!r}")
    return value


def to_options(flags: dict[str, Any], on_job: bool) -> Options:
    form = f"a number from 1 to {_RANKS_MAX}, gpu, xpu, cpu or auto"
    ranks = _matching(flags, "nproc_per_node", r"0*[1-9]\d{0,8}|gpu|xpu|cpu|auto", form)
    if ranks.isdecimal() and int(ranks) > _RANKS_MAX:
        raise ValueError(f"--nproc-per-node takes {form}, not {ranks}")
    arguments, grace_s = list(flags["arguments"]), flags["shutdown_timeout"]
    return Options(
        program=flags["script"],
        arguments=arguments[arguments[:1] == ["--"] :],
        is_module=flags["module"],
        is_python=not flags["no_python"],
        may_fork=not flags["no_fork"],
        ranks=ranks,
        role=flags["role"],
        virtual_local_rank=flags["virtual_local_rank"],
        max_restarts=flags["max_restarts"],
        signals=_signals(flags["signals_to_handle"]),
        grace_s=store.effective()["preemption_grace"] if grace_s is None else grace_s,
        rendezvous=_rendezvous(flags | {"standalone": True, "nnodes": "1"} if on_job else flags),
        logging=_logging(flags),
    )


def _signals(names: str) -> list[int]:
    numbers: list[int] = []
    for name in map(str.strip, names.split(",")):
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise ValueError(f"--signals-to-handle: {name!r} is no signal that can be passed on")
        if not (name == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN):  # nohup
            numbers.append(signal.Signals[name])
    return numbers


def _rendezvous(flags: dict[str, Any]) -> Rendezvous:
    counts = _matching(flags, "nnodes", r"[1-9]\d{0,8}(:[1-9]\d{0,8})?", "a number or MIN:MAX")
    least, most = int(counts.partition(":")[0]), int(counts.rpartition(":")[2])
    backend, endpoint, run_id = flags["rdzv_backend"], flags["rdzv_endpoint"], flags["rdzv_id"]
    if least > most or (flags["standalone"] and least > 1):
        raise ValueError(
            f"--nnodes {counts} " + ("is empty" if least > most else "is not standalone")
        )
    has_no_place = backend == "static" and not endpoint and flags["master_port"] is None
    if flags["standalone"] or (has_no_place and most == 1):
        import uuid

        backend, endpoint, run_id, most = "c10d", "", str(uuid.uuid4()), 1
    if backend not in ("static", "c10d"):
        raise ValueError(f"--rdzv-backend {backend} is not supported: use static or c10d")
    node_rank = flags["node_rank"] if backend == "static" else None
    if node_rank is None:
        host, port = _endpoint(endpoint or "localhost", 29400)
    elif node_rank >= most:
        raise ValueError(f"--node-rank {node_rank} must be below --nnodes, which is {most}")
    else:
        given = 29500 if flags["master_port"] is None else flags["master_port"]
        host, port = _endpoint(endpoint or flags["master_addr"], given)
    if port == 0 and most > 1:
        raise ValueError("other nodes cannot find port 0: give --master-port or --rdzv-endpoint")
    settings = _settings(flags["rdzv_conf"])
    return Rendezvous(
        nodes_min=least if node_rank is None else most,
        nodes_max=most,
        host=host,
        port=port,
        run_id=run_id,
        node_rank=node_rank,
        is_host=bool(settings["is_host"]) if "is_host" in settings else None,
        local_address=flags["local_addr"],
        timeout_s=settings.get("join_timeout", settings.get("timeout", 900)),
        last_call_s=settings.get("last_call_timeout", 30),
    )


def _endpoint(text: str, port: int) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip(), re.ASCII)
    if not found and re.fullmatch(r"[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:]*", text):
        return text, port
    if not found or int(found[3] or 0) > 65535:
        raise ValueError(f"{text!r} is not HOST, HOST:PORT or [IPV6]:PORT")
    return found[1] or found[2], int(found[3] or port)


def _settings(text: str) -> dict[str, float]:
    words = dict.fromkeys(["true", "t", "yes", "y"], "1")
    words |= dict.fromkeys(["false", "f", "no", "n"], "0")
    settings = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if key not in SETTINGS + _SETTINGS_WITHOUT_EFFECT:
            raise ValueError(f"--rdzv-conf {key} is not supported: it has {', '.join(SETTINGS)}")
        try:
            settings[key] = float(words.get(value.lower(), value))
        except ValueError:
            settings[key] = math.nan
        if not 0 <= settings[key] < math.inf:
            raise ValueError(f"--rdzv-conf {key} cannot be {value!r}")
    return settings


def _logging(flags: dict[str, Any]) -> Logging:
    def streams(flag: str) -> Streams:
        form = "0, 1, 2 or 3, or such values by local rank, as in 0:1,1:2"
        text = _matching(flags, flag, r"[0-3]|\d+:[0-3](,\d+:[0-3])*", form)
        pairs = [each.rpartition(":") for each in text.split(",")]
        return {int(rank) if rank else None: int(value) for rank, _, value in pairs}

    def needles(text: str) -> list[str]:
        return [each.replace(",,", ",") for each in re.findall(r"(?:[^,]|,,)+", text)]

    shown = _matching(flags, "local_ranks_filter", r"(\d+(, *\d+)*)?", "numbers such as 0,1")
    return Logging(
        folder=flags["log_dir"],
        redirects=streams("redirects"),
        tee=streams("tee"),
        shown_ranks=frozenset(map(int, re.findall(r"\d+", shown))),
        needles={
            1: needles(flags["duplicate_stdout_filters"]),
            2: needles(flags["duplicate_stderr_filters"]),
        },
    )
