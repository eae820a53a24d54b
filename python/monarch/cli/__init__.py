"""This package is the `monarch` command. A subcommand is imported only when it is used."""

import importlib

import click

# For each subcommand, the module that defines it.
_COMMANDS = {
    "apply": "jobs",
    "context": "contexts",
    "dashboard": "inspection",
    "debug": "inspection",
    "demo": "demo",
    "doctor": "doctor",
    "exec": "jobs",
    "export": "export",
    "kill": "contexts",
    "logs": "inspection",
    "plan": "plan",
    "run": "run",
    "shell": "jobs",
    "stacks": "inspection",
    "status": "inspection",
    "top": "inspection",
    "trace": "inspection",
    "worker": "worker",
}


class _Commands(click.Group):
    """This group finds each subcommand in its module when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(command for command in commands if command.name == cmd_name)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="monarch-cpp")
@click.pass_context
def main(context: click.Context) -> None:
    """Drive meshes of processes and actors from one Python script."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
        context.exit(1)
