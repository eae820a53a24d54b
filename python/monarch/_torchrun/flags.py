"""This module is the only parser of torchrun's flags.

`monarch run` builds its command from `parameters`, and calls `to_options`. `monarch.job.spmd.serve`
calls `parse_single_node`. A flag that is wrong or not supported raises `ValueError`.
"""

import math
import os
import re
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from monarch._settings import store
from monarch._torchrun.loopback import LOOPBACK
from monarch._torchrun.options import LaunchOptions, LogOptions, RendezvousOptions, StreamsByRank

#: What click has parsed, by the name of the flag with underscores.
Flags = Mapping[str, Any]

_RANKS_MAX = 4096
_STATIC_PORT = 29500
_C10D_PORT = 29400
#: Each flag that is refused, with advice for the user.
_UNSUPPORTED = {
    "run_path": "leave it out, and the script runs as `python` would run it",
    "logs_specs": "use --log-dir, --redirects and --tee",
    "numa_binding": "use --no-python with numactl",
    "event_log_handler": "it records no events",
}
_RDZV_CONF_KEYS = "join_timeout", "timeout", "last_call_timeout", "is_host"
_RDZV_CONF_KEYS_WITHOUT_EFFECT = (
    "read_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
)
_RENDEZVOUS_FLAGS = (
    "nnodes",
    "node_rank",
    "standalone",
    "master_addr",
    "master_port",
    "rdzv_backend",
    "rdzv_endpoint",
)
_CHOSEN_BY_A_JOB = (*_RENDEZVOUS_FLAGS, "local_addr")
_SINGLE_NODE_FLAGS = (*_RENDEZVOUS_FLAGS, "rdzv_id", "nproc_per_node", "module")


def parameters() -> list[click.Option]:
    """Declares torchrun's flags. Each has a variable, such as PET_NNODES for --nnodes."""

    def flag(*names: str, **details: Any) -> click.Option:
        details.setdefault("envvar", "PET_" + names[0][2:].replace("-", "_").upper())
        return click.Option(names, show_default=True, **details)

    return [
        flag("--nproc-per-node", default="1", help="A number, gpu, xpu, cpu or auto."),
        flag("--nnodes", default="1", help="A number, or MIN:MAX with c10d."),
        flag("--module", "-m", is_flag=True, help="SCRIPT is a module, as for `python -m`."),
        flag("--no-python", is_flag=True, help="SCRIPT is any program."),
        flag("--max-restarts", type=click.IntRange(0), default=0, help="After a rank fails."),
        flag("--standalone", is_flag=True, help="One node, on a free loopback port."),
        flag("--node-rank", type=click.IntRange(0), default=0, help="For the static backend."),
        flag("--master-addr", default=LOOPBACK, help="Node 0, for the static backend."),
        flag("--master-port", type=click.IntRange(0, 65535), help=f"[default: {_STATIC_PORT}]"),
        flag("--rdzv-backend", default="static", help="static or c10d."),
        flag("--rdzv-endpoint", default="", help="HOST:PORT of node 0."),
        flag("--rdzv-id", default="none", help="The run's name, the same on every node."),
        flag("--rdzv-conf", default="", help=f"KEY=VALUE,... of {', '.join(_RDZV_CONF_KEYS)}."),
        flag("--local-addr", help="MASTER_ADDR, if this is node 0 of c10d."),
        flag("--role", default="default", help="ROLE_NAME."),
        flag(
            "--virtual-local-rank", is_flag=True, help="Each rank sees one GPU, and LOCAL_RANK=0."
        ),
        flag("--log-dir", help="For the files of --redirects and --tee."),
        flag(
            "--redirects",
            "-r",
            default="0",
            help="To files: 1 stdout, 2 stderr, 3 both; or 0:1,1:2.",
        ),
        flag("--tee", "-t", default="0", help="Likewise, and to the console with a prefix."),
        flag("--local-ranks-filter", default="", help="The only local ranks on the console."),
        flag(
            "--duplicate-stdout-filters",
            default="",
            help="Teed lines with these go to one more file.",
        ),
        flag("--duplicate-stderr-filters", default="", help="Likewise."),
        flag(
            "--signals-to-handle",
            default="SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
            help="Those that are passed on, and end the run.",
        ),
        flag(
            "--shutdown-timeout",
            type=click.FloatRange(0, 1e9),
            envvar=["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"],
            help="Seconds from a signal to SIGKILL.  [default: preemption_grace]",
        ),
        flag("--monitor-interval", type=float, hidden=True),
        flag("--start-method", type=click.Choice(["spawn", "fork", "forkserver"]), hidden=True),
        flag("--run-path", is_flag=True, hidden=True),
        flag("--logs-specs", hidden=True),
        flag("--numa-binding", hidden=True),
        flag("--event-log-handler", hidden=True),
    ]


def context_settings(known: Callable[[], Sequence[click.Parameter]]) -> dict[str, Any]:
    """Makes click read the `known` flags as torchrun does.

    The flags end at the script. Underscores stand for hyphens, and a flag may be cut short as long
    as only one fits.
    """

    def spell_out(token: str) -> str:
        if len(token) == 1:
            return token
        start = "--" + token.replace("_", "-")
        fits = [name for parameter in known() for name in parameter.opts if name.startswith(start)]
        return (fits[0] if len(fits) == 1 else start).removeprefix("--")

    return {"allow_interspersed_args": False, "token_normalize_func": spell_out}


def given_on_command_line(context: click.Context) -> list[str]:
    """Returns the names of the flags that come from neither a default nor a variable."""
    wanted = click.core.ParameterSource.COMMANDLINE
    return [name for name in context.params if context.get_parameter_source(name) == wanted]


@dataclass(frozen=True)
class SingleNodeCommand:
    """This is all that a torchrun command says if it runs on one node, without a launcher."""

    #: What follows `python`: `["train.py", ...]` or `["-m", "train", ...]`.
    script_args: list[str]
    nnodes: str
    nproc_per_node: str
    master_address: str
    master_port: int | None


def parse_single_node(words: Sequence[str]) -> SingleNodeCommand:
    """Parses the words after `torchrun`. It ignores PET_ variables and the rendezvous's flags."""
    known = parameters()
    accepted = [option for option in known if option.name in _SINGLE_NODE_FLAGS]
    for option in accepted:
        option.envvar = None
    command = click.Command(
        "torchrun",
        context_settings=context_settings(lambda: known),
        params=[*accepted, click.Argument(["script"], nargs=-1, type=click.UNPROCESSED)],
        add_help_option=False,
    )
    try:
        flags = command.make_context("torchrun", list(words)).params
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None
    if not flags["script"]:
        raise ValueError("they name no script")
    return SingleNodeCommand(
        script_args=["-m", *flags["script"]] if flags["module"] else list(flags["script"]),
        nnodes=flags["nnodes"],
        nproc_per_node=_nproc_per_node(flags),
        master_address=flags["master_addr"],
        master_port=flags["master_port"],
    )


def to_options(flags: Flags, given: Collection[str], on_job: bool) -> LaunchOptions:
    """Checks the flags of `monarch run`, of which those in `given` were on the command line."""
    _refuse_unsupported(flags)
    if on_job:
        for flag in _CHOSEN_BY_A_JOB:
            if flag in given:
                raise ValueError(f"{_name(flag)} cannot go with --job, whose hosts are the nodes")
        flags = {**flags, "standalone": True, "nnodes": "1"}  # until the job's hosts are known
    arguments = list(flags["arguments"])
    if arguments[:1] == ["--"]:
        del arguments[0]
    grace_s = flags["shutdown_timeout"]
    return LaunchOptions(
        program=flags["script"],
        arguments=arguments,
        is_module=flags["module"],
        is_python=not flags["no_python"],
        may_fork=not flags["no_fork"],
        nproc_per_node=_nproc_per_node(flags),
        role=flags["role"],
        virtual_local_rank=flags["virtual_local_rank"],
        max_restarts=flags["max_restarts"],
        signals=_signals(flags["signals_to_handle"]),
        grace_s=store.effective()["preemption_grace"] if grace_s is None else grace_s,
        rendezvous=_rendezvous_options(flags),
        logging=_log_options(flags),
    )


def _name(flag: str) -> str:
    return "--" + flag.replace("_", "-")


def _refuse_unsupported(flags: Flags) -> None:
    for flag, advice in _UNSUPPORTED.items():
        if flags[flag] and flags[flag] != "null":
            raise ValueError(f"{_name(flag)} is not supported: {advice}")
    if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        raise ValueError("TORCHELASTIC_ENABLE_FILE_TIMER is not supported")
    if flags["module"] and flags["no_python"]:
        raise ValueError("--module needs Python, so it cannot go with --no-python")


def _matching(flags: Flags, flag: str, pattern: str, form: str) -> str:
    """Returns a flag's value, which must match `pattern`. `form` describes that to the user."""
    value = str(flags[flag]).strip()
    if not re.fullmatch(pattern, value, re.ASCII):
        raise ValueError(f"{_name(flag)} takes {form}, not {value!r}")
    return value


def _nproc_per_node(flags: Flags) -> str:
    form = f"a number from 1 to {_RANKS_MAX}, gpu, xpu, cpu or auto"
    value = _matching(flags, "nproc_per_node", r"0*[1-9]\d{0,8}|gpu|xpu|cpu|auto", form)
    if value.isdecimal() and int(value) > _RANKS_MAX:
        raise ValueError(f"--nproc-per-node takes {form}, not {value}")
    return value


def _signals(names: str) -> list[int]:
    numbers: list[int] = []
    for name in map(str.strip, names.split(",")):
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise ValueError(f"--signals-to-handle: {name!r} is no signal that can be passed on")
        is_under_nohup = name == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        if not is_under_nohup:
            numbers.append(signal.Signals[name])
    return numbers


def _node_counts(flags: Flags) -> tuple[int, int]:
    counts = _matching(flags, "nnodes", r"[1-9]\d{0,8}(:[1-9]\d{0,8})?", "a number or MIN:MAX")
    least, most = int(counts.partition(":")[0]), int(counts.rpartition(":")[2])
    if least > most:
        raise ValueError(f"--nnodes {counts} is empty")
    if flags["standalone"] and least > 1:
        raise ValueError(f"--nnodes {counts} is not standalone")
    return least, most


def _rendezvous_options(flags: Flags) -> RendezvousOptions:
    nodes_min, nodes_max = _node_counts(flags)
    backend = flags["rdzv_backend"]
    endpoint = flags["rdzv_endpoint"]
    run_id = flags["rdzv_id"]
    master_port = flags["master_port"]
    names_no_port = backend == "static" and not endpoint and master_port is None
    node_rank = None
    if flags["standalone"] or (names_no_port and nodes_max == 1):
        import uuid

        run_id = str(uuid.uuid4())
        nodes_max = 1
        host, port = "localhost", _C10D_PORT
    elif backend == "c10d":
        host, port = _endpoint(endpoint or "localhost", _C10D_PORT)
    elif backend == "static":
        node_rank = flags["node_rank"]
        if node_rank >= nodes_max:
            raise ValueError(
                f"--node-rank {node_rank} must be below --nnodes, which is {nodes_max}"
            )
        nodes_min = nodes_max
        default_port = _STATIC_PORT if master_port is None else master_port
        host, port = _endpoint(endpoint or flags["master_addr"], default_port)
    else:
        raise ValueError(f"--rdzv-backend {backend} is not supported: use static or c10d")
    if port == 0 and nodes_max > 1:
        raise ValueError("other nodes cannot find port 0: give --master-port or --rdzv-endpoint")
    conf = _rdzv_conf(flags["rdzv_conf"])
    return RendezvousOptions(
        nodes_min=nodes_min,
        nodes_max=nodes_max,
        host=host,
        port=port,
        run_id=run_id,
        node_rank=node_rank,
        is_host=bool(conf["is_host"]) if "is_host" in conf else None,
        local_address=flags["local_addr"],
        timeout_s=conf.get("join_timeout", conf.get("timeout", 900)),
        last_call_s=conf.get("last_call_timeout", 30),
    )


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip(), re.ASCII)
    is_bare_ipv6 = not found and re.fullmatch(r"[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:]*", text)
    if is_bare_ipv6:
        return text, default_port
    if not found or int(found[3] or 0) > 65535:
        raise ValueError(f"{text!r} is not HOST, HOST:PORT or [IPV6]:PORT")
    return found[1] or found[2], int(found[3] or default_port)


def _rdzv_conf(text: str) -> dict[str, float]:
    booleans = dict.fromkeys(["true", "t", "yes", "y"], "1")
    booleans |= dict.fromkeys(["false", "f", "no", "n"], "0")
    conf = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if key not in _RDZV_CONF_KEYS + _RDZV_CONF_KEYS_WITHOUT_EFFECT:
            keys = ", ".join(_RDZV_CONF_KEYS)
            raise ValueError(f"--rdzv-conf {key} is not supported: it has {keys}")
        try:
            conf[key] = float(booleans.get(value.lower(), value))
        except ValueError:
            conf[key] = math.nan
        if not 0 <= conf[key] < math.inf:
            raise ValueError(f"--rdzv-conf {key} cannot be {value!r}")
    return conf


def _log_options(flags: Flags) -> LogOptions:
    shown = _matching(flags, "local_ranks_filter", r"(\d+(, *\d+)*)?", "numbers such as 0,1")
    return LogOptions(
        folder=flags["log_dir"],
        redirects=_streams_by_rank(flags, "redirects"),
        tee=_streams_by_rank(flags, "tee"),
        shown_ranks=frozenset(map(int, re.findall(r"\d+", shown))),
        duplicate_filters={
            1: _split_filters(flags["duplicate_stdout_filters"]),
            2: _split_filters(flags["duplicate_stderr_filters"]),
        },
    )


def _streams_by_rank(flags: Flags, flag: str) -> StreamsByRank:
    form = "0, 1, 2 or 3, or such values by local rank, as in 0:1,1:2"
    text = _matching(flags, flag, r"[0-3]|\d+:[0-3](,\d+:[0-3])*", form)
    pairs = [pair.rpartition(":") for pair in text.split(",")]
    return {int(rank) if rank else None: int(value) for rank, _, value in pairs}


def _split_filters(text: str) -> list[str]:
    """Splits at commas. A doubled comma stands for one that is part of a filter."""
    return [each.replace(",,", ",") for each in re.findall(r"(?:[^,]|,,)+", text)]
