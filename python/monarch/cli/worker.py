"""This module is `monarch worker`, which makes this machine a host."""

import os
from pathlib import Path

import click

from monarch._native import find_address

DEFAULT_ADDRESS = "tcp://0.0.0.0:26600"


@click.command()
@click.option(
    "--address",
    default=DEFAULT_ADDRESS,
    show_default=True,
    help="Where to listen. Port 0 picks a free one.",
)
@click.option(
    "--key-file",
    type=click.Path(path_type=Path),
    help="The key that controllers must have.  [default: $MONARCH_KEY_FILE, or ~/.monarch/key]",
)
@click.option(
    "--data-address",
    help="The address, subnet or interface for tensors between hosts.  "
    "[default: $MONARCH_DATA_ADDRESS, or where the controller reaches this worker]",
)
def worker(address: str, key_file: Path | None, data_address: str | None) -> None:
    """Run procs for controllers on other machines.

    It serves every controller that has the key, until one of them shuts it down.
    """
    from monarch._runtime import worker_process
    from monarch._runtime.network import key

    try:
        data_address = data_address or os.environ.get("MONARCH_DATA_ADDRESS")
        if data_address:
            find_address(data_address)
            os.environ["MONARCH_DATA_ADDRESS"] = data_address
        worker_process.become_worker(address, key.load(key_file))
    except (OSError, ValueError, NotImplementedError) as error:
        raise click.ClickException(getattr(error, "strerror", None) or str(error)) from None
