"""Options that can also be set by environment variables or a TOML file.

A flag overrides a variable, which overrides the file.
"""

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import click

from plateful.errors import BadInput, BadSettings
from plateful.rpc import addresses

Command = Callable[..., None]
Resolver = Callable[[str, Path], str]
"""Returns a setting's value with any path in it resolved against the file's directory."""


def create_setting_option(
    flag: str, *, command_name: str = "serve", **options: Any
) -> Callable[[Command], Command]:
    """Return a click option for `--FLAG` that `PLATEFUL_COMMAND_FLAG` also sets."""
    variable = f"PLATEFUL_{command_name}_{flag.removeprefix('--')}".replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, **options)


def create_config_option(
    command_name: str, help_text: str, resolvers: Mapping[str, Resolver] | None = None
) -> Callable[[Command], Command]:
    """Return the option `--config`, a TOML file of defaults for `command_name`'s parameters.

    A `click.Path` is relative to the file. `resolvers`, by parameter name, handle other values
    that can contain a path.
    """

    def load_defaults(context: click.Context, _: object, path: Path | None) -> None:
        if path is not None:
            group = cast(click.Group, context.find_root().command)
            command = cast(click.Command, group.get_command(context, command_name))
            context.default_map = _load_defaults(path, command, resolvers or {})

    return create_setting_option(
        "--config",
        command_name=command_name,
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        is_eager=True,
        expose_value=False,
        callback=load_defaults,
        help=help_text,
    )


def _load_defaults(
    path: Path, command: click.Command, resolvers: Mapping[str, Resolver]
) -> dict[str, Any]:
    """Return the validated settings in the file at `path`, by `command`'s parameter names."""
    from plateful.formats.settings_file import read_settings

    parameters = {
        _normalize_key(spelling): parameter
        for parameter in command.params
        if parameter.expose_value
        for spelling in (str(parameter.name), *parameter.opts, str(parameter.envvar or ""))
        if spelling
    }
    defaults: dict[str, Any] = {}
    for key, value in read_settings(path, ("plateful", str(command.name))):
        if not (parameter := parameters.get(_normalize_key(key))):
            matches = difflib.get_close_matches(_normalize_key(key), parameters, 1)
            hint = "".join(f"; did you mean {_get_key(parameters[match])}?" for match in matches)
            if isinstance(value, dict):
                hint = "; write each setting at the top level, outside any table"
            raise BadSettings(f"{path}: there is no setting {key!r}{hint}")
        if (name := str(parameter.name)) in defaults:
            raise BadSettings(f"{path}: {_get_key(parameter)} is set twice")
        is_list = parameter.multiple or parameter.nargs == -1
        values = value if isinstance(value, list) else [value]
        if not is_list and len(values) != 1:
            raise BadSettings(f"{path}: {_get_key(parameter)} takes one value, got {len(values)}")
        try:
            texts = [
                _convert_value(parameter, item, path.parent, resolvers.get(name)) for item in values
            ]
        except (click.BadParameter, BadInput, RuntimeError) as error:
            raise BadSettings(f"{path}: {_get_key(parameter)}: {error}") from None
        defaults[name] = texts if is_list else texts[0]
    return defaults


def _normalize_key(key: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", key)).lower()


def _get_key(parameter: click.Parameter) -> str:
    return max(parameter.opts, key=len).lstrip("-").replace("-", "_")


def _convert_value(
    parameter: click.Parameter, value: object, base_directory: Path, resolver: Resolver | None
) -> str:
    """Return `value` as a flag's argument, with paths resolved against `base_directory`."""
    is_text = isinstance(parameter.type, click.Path | click.types.StringParamType)
    if type(value) not in ((str, int) if is_text else (str, int, float, bool)):
        expected = "text in quotes" if is_text else f"a value of type {parameter.type.name}"
        raise click.BadParameter(f"expected {expected}, got a {type(value).__name__}")
    if not (text := str(value).strip()) or "\0" in text:
        raise click.BadParameter(f"{text!r} is not a valid value; set one, or remove the line")
    if resolver:
        text = resolver(text, base_directory)
    elif isinstance(parameter.type, click.Path):
        text = str(resolve_path(text, base_directory))
    elif isinstance(parameter.type, click.Choice):
        text = unicodedata.normalize("NFKC", text).removesuffix(".")
    if not isinstance(parameter.type, click.Path):  # A command checks only the paths that it uses.
        parameter.type.convert(text, None, None)
    return text


def resolve_path(text: str, base_directory: Path) -> Path:
    """Return the path `text` relative to `base_directory`.

    Unless it exists as written, its variables are expanded and its accents are composed (NFC).
    """
    literal_path = base_directory / Path(os.fsdecode(text.encode())).expanduser()
    if os.path.lexists(literal_path):
        return literal_path
    expanded = os.path.expandvars(os.fsdecode(unicodedata.normalize("NFC", text).encode()))
    if variable := re.search(r"\$\{?\w+\}?", expanded):
        raise click.BadParameter(f"the environment variable {variable[0]} is not set")
    return base_directory / Path(expanded).expanduser()


def _resolve_address(address: str, base_directory: Path) -> str:
    if re.search(r"[,\s]\s*(unix:|\S+:[0-9]+$)", address):
        raise click.BadParameter('write several addresses as a list: ["unix:PATH", "HOST:PORT"]')
    socket_path = addresses.parse_socket_path(address)
    return f"unix:{resolve_path(str(socket_path), base_directory)}" if socket_path else address


config_option = create_config_option(
    "serve",
    "A TOML file of the daemon's options, such as `storage_mib = 4000`.",
    {"listen": _resolve_address},
)
data_option = create_setting_option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "plateful"),
    callback=lambda _context, _option, path: path.expanduser(),
    show_default=True,
    help="The data directory, which stores the device's samples, bundles and engines.",
)
