"""The `plateful` group imports a command's modules on demand."""

import pkgutil
import subprocess
import sys
from importlib import import_module

from click.testing import CliRunner

from plateful import cli


def test_command_table_lists_every_command_of_every_module():
    for module in pkgutil.iter_modules(cli.__path__):
        for command in getattr(import_module(f"plateful.cli.{module.name}"), "COMMANDS", ()):
            assert command.name in cli.COMMAND_NAMES_BY_MODULE[module.name]
    expected_names = set().union(*cli.COMMAND_NAMES_BY_MODULE.values())
    help_text = CliRunner().invoke(cli.main, ["--help"]).output.partition("Commands:\n")[2]
    assert {line.split()[0] for line in help_text.splitlines()} == expected_names


def test_command_imports_only_its_own_modules():
    script = """
import sys
from plateful.cli import main
main.get_command(None, "status")
print(*sys.modules)
print(*main.get_command(None, "fleet").commands)
"""
    modules, subcommands = subprocess.check_output([sys.executable, "-c", script]).splitlines()
    unexpected = {b"plateful.cli.serve", b"plateful.formats.packs", b"numpy", b"PIL", b"rich"}
    assert not unexpected.intersection(modules.split())
    assert {b"sync", b"status"} <= set(subcommands.split())
