"""`monarch demo`: checks the input, then starts the demo's controller."""

import importlib.util
import math
import os
from pathlib import Path

import click

from monarch.demo.text import BadText, Corpus, python_documentation, read_text


@click.command()
@click.argument("text_file", required=False, type=click.Path(path_type=Path))
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    help="Train for this many steps, however long they take.",
)
@click.option(
    "--seconds",
    type=click.IntRange(1, 24 * 3600),
    help="Train for at most this long.  [default: 60, without --steps]",
)
@click.option(
    "--trainers",
    type=click.IntRange(1, 64),
    default=2,
    show_default=True,
    help="The number of trainer processes.",
)
def demo(text_file: Path | None, steps: int | None, seconds: int | None, trainers: int) -> None:
    """Train a small GPT on a mesh of actors.

    It learns from TEXT_FILE (UTF-8), or else from Python's own documentation.
    """
    try:
        corpus = Corpus(python_documentation() if text_file is None else read_text(text_file))
    except BadText as error:
        raise click.ClickException(str(error)) from None
    if importlib.util.find_spec("torch") is None:
        raise click.ClickException("the demo needs torch: run `pip install torch numpy`")

    # Without DNS, torch's store warns that 127.0.0.1 has no name, across the progress bar.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    import asyncio

    from monarch.demo.controller import run

    asyncio.run(run(corpus, trainers, steps, seconds or (math.inf if steps else 60)))
