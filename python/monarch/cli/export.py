"""This module is `monarch export`, which turns a checkpoint into safetensors."""

import click


@click.command()
@click.argument("checkpoint")
@click.argument("output")
def export(checkpoint: str, output: str) -> None:
    """Write a checkpoint's weights as safetensors.

    CHECKPOINT is a folder or a URL: one checkpoint, or a run's checkpoint_dir for its newest.
    OUTPUT is a new folder, or a file whose name ends in .safetensors.
    """
    try:
        from monarch._base.errors import UsageError
        from monarch._training.checkpoint.export import export as write
        from monarch._training.checkpoint.paths import local_path, location_of

        try:
            reader = write(location_of(checkpoint), local_path(output))
        except (UsageError, OSError) as error:
            raise click.ClickException(str(error)) from None
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}: install monarch-cpp[torch]") from None
    click.echo(f"Wrote step {reader.manifest.step} from {reader.path} to {output}")
