"""The `plateful` command. It accesses a running device only through the gRPC API."""

import io
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import click

from plateful import __version__
from plateful.errors import PlatefulError
from plateful.system.utf8_mode import restart_in_utf8_mode

COMMAND_NAMES_BY_MODULE = {
    "attributes": ["attributes"],
    "bundles": ["keygen", "sign", "add-detector", "prebuild"],
    "catalogs": ["catalog", "fleet"],
    "certs": ["certs"],
    "classes": ["classes", "create", "rename", "merge", "forget"],
    "classify": ["classify"],
    "console": ["console"],
    "decisions": ["decisions"],
    "demo": ["demo"],
    "doctor": ["doctor"],
    "fleet": ["fleet"],
    "fleet_status": ["fleet"],
    "history": ["undo", "history"],
    "menus": ["menu"],
    "review": ["review"],
    "samples": ["samples", "purge"],
    "serve": ["serve"],
    "shelves": ["shelf"],
    "stats": ["stats"],
    "status": ["status"],
    "teach": ["teach", "correct"],
    "transfer": ["export", "import", "backup", "restore"],
    "update": ["update"],
    "watch": ["watch", "door"],
    "weights": ["weights", "bundle"],
}
"""The commands that each module of this package has in its `COMMANDS`, or adds a subcommand to."""


class CommandGroup(click.Group):
    """A command group that reports a `PlatefulError` as one line, with exit status 1."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the process's entry point."""
        restart_in_utf8_mode()
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PlatefulError as error:
            raise click.ClickException(str(error)) from None


class _LazyCommandGroup(CommandGroup):
    """A group that imports only the modules of the command that runs, to shorten start-up."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        modules = [module for module, names in COMMAND_NAMES_BY_MODULE.items() if cmd_name in names]
        # The error for an unknown name suggests similar ones, from all commands.
        self._add_commands(modules or COMMAND_NAMES_BY_MODULE)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._add_commands(COMMAND_NAMES_BY_MODULE)
        return super().list_commands(ctx)

    def _add_commands(self, modules: Iterable[str]) -> None:
        for module in modules:
            for command in import_module(f"{__name__}.{module}").COMMANDS:
                self.add_command(command)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Recognise food in images, and learn a new class from a few samples."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may not cover a label's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
