"""`monarch run`: checks torchrun's flags, then starts the launcher."""

from collections.abc import Callable
from typing import Any

import click

from monarch._torchrun import flags as _flags
from monarch._torchrun.options import LOOPBACK, LaunchError

_DEFAULT_JOB = ".monarch/job_state.pkl"


def _flag(*names: str, **details: Any) -> Callable[[Any], Any]:
    """As with torchrun, PET_NNODES stands for --nnodes, and so on."""
    variable = "PET_" + names[0][2:].replace("-", "_").upper()
    details.setdefault("envvar", variable)
    return click.option(*names, show_default=True, **details)


def _spelt_out(token: str) -> str:
    """Underscores are hyphens, and a flag may be cut short as long as only one fits."""
    if len(token) == 1:
        return token
    start = "--" + token.replace("_", "-")
    fits = [name for each in run.params for name in each.opts if name.startswith(start)]
    return (fits[0] if len(fits) == 1 else start)[2:]


@click.command(
    context_settings={"allow_interspersed_args": False, "token_normalize_func": _spelt_out}
)
@_flag("--nproc-per-node", default="1", help="A number, gpu, xpu, cpu or auto.")
@_flag("--nnodes", default="1", help="A number, or MIN:MAX with c10d.")
@_flag("--module", "-m", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@_flag("--no-python", is_flag=True, help="SCRIPT is any program.")
@_flag("--max-restarts", type=click.IntRange(0), default=0, help="After a rank fails.")
@_flag("--standalone", is_flag=True, help="One node, on a free loopback port.")
@_flag("--node-rank", type=click.IntRange(0), default=0, help="For the static backend.")
@_flag("--master-addr", default=LOOPBACK, help="Node 0, for the static backend.")
@_flag("--master-port", type=click.IntRange(0, 65535), help="[default: 29500]")
@_flag("--rdzv-backend", default="static", help="static or c10d.")
@_flag("--rdzv-endpoint", default="", help="HOST:PORT of node 0.")
@_flag("--rdzv-id", default="none", help="The run's name, the same on every node.")
@_flag("--rdzv-conf", default="", help=f"KEY=VALUE,... of {', '.join(_flags.SETTINGS)}.")
@_flag("--local-addr", help="MASTER_ADDR, if this is node 0 of c10d.")
@_flag("--role", default="default", help="ROLE_NAME.")
@_flag("--virtual-local-rank", is_flag=True, help="Each rank sees one GPU, and LOCAL_RANK=0.")
@_flag("--log-dir", help="For the files of --redirects and --tee.")
@_flag("--redirects", "-r", default="0", help="To files: 1 stdout, 2 stderr, 3 both; or 0:1,1:2.")
@_flag("--tee", "-t", default="0", help="Likewise, and to the console with a prefix.")
@_flag("--local-ranks-filter", default="", help="The only local ranks on the console.")
@_flag("--duplicate-stdout-filters", default="", help="Teed lines with these go to one more file.")
@_flag("--duplicate-stderr-filters", default="", help="Likewise.")
@_flag(
    "--signals-to-handle",
    default="SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    help="Those that are passed on, and end the run.",
)
@_flag(
    "--shutdown-timeout",
    type=click.FloatRange(0, 1e9),
    envvar=["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"],
    help="Seconds from a signal to SIGKILL.  [default: preemption_grace]",
)
@_flag("--monitor-interval", type=float, hidden=True)
@_flag("--start-method", type=click.Choice(["spawn", "fork", "forkserver"]), hidden=True)
@_flag("--run-path", is_flag=True, hidden=True)
@_flag("--logs-specs", hidden=True)
@_flag("--numa-binding", hidden=True)
@_flag("--event-log-handler", hidden=True)
@click.option("--no-fork", is_flag=True, help="Start every rank as a fresh interpreter.")
@click.option("--job", is_flag=True, help=f"Run on every host of the job in {_DEFAULT_JOB}.")
@click.option("--job-file", metavar="FILE", help="Likewise, for the job that is saved there.")
@click.option("--mesh", help="Which of the job's meshes, if it has several.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(**flags: Any) -> None:
    """Run SCRIPT on several ranks, as torchrun does."""
    job = flags["job_file"] or (flags["job"] and _DEFAULT_JOB)
    source_of = click.get_current_context().get_parameter_source
    typed = [flag for flag in flags if source_of(flag) == click.core.ParameterSource.COMMANDLINE]
    try:
        _flags.refuse(flags, typed, bool(job))
        options = _flags.to_options(flags, bool(job))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        if job:
            from monarch._launch.job import run_on_job

            run_on_job(options, job, flags["mesh"])
        from monarch._launch.node import run_node

        run_node(options)
    except (LaunchError, OSError) as error:
        raise click.ClickException(str(error)) from None
