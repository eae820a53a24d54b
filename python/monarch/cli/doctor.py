"""This module is `monarch doctor`, which checks each host and says how to fix what it finds."""

import sys

import click

from monarch.cli._errors import reported


@click.command()
@click.option("--worker", "workers", multiple=True, metavar="ADDRESS", help="Check this worker.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.1, 3600),
    default=10,
    show_default=True,
    help="Seconds for a host to answer.",
)
@reported()
def doctor(workers: tuple[str, ...], timeout: float) -> None:
    """Check the network, versions, limits, GPUs and RDMA of each host.

    The hosts are the given workers, or those of the running job, or else this machine.
    """
    from monarch.cli import _doctor_report
    from monarch.config import configure

    configure(mesh_attach_config_timeout=f"{round(timeout * 1000)}ms")
    targets = _doctor_report.targets_to_check(workers, timeout)
    has_fault = _doctor_report.show(_doctor_report.check_hosts(targets, timeout))
    sys.exit(1 if has_fault else 0)
