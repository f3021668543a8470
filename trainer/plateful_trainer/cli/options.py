"""The arguments and options that several commands share."""

import tempfile
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from plateful.domain.models import MODEL_NAMES
from plateful.learning.settings import VARIANTS
from plateful_trainer.datasets.selection import Condition

Decorator = Callable[[Any], Any]

EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _ensure_writable(directory: Path) -> None:
    """Create `directory` and test a write, so that a bad path fails before a long run."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise click.BadParameter(f"cannot write in {directory}: {error.strerror}") from None


def _validate_output_path(_context: click.Context, _option: click.Parameter, path: Path) -> Path:
    _ensure_writable(path.parent)
    return path


def _validate_cache_directory(
    _context: click.Context, _option: click.Parameter, directory: Path | None
) -> Path | None:
    if directory:
        _ensure_writable(directory)
    return directory


def _create_output_option(help_text: str) -> Decorator:
    return click.option(
        "--out",
        "output_path",
        required=True,
        type=click.Path(dir_okay=False, path_type=Path),
        callback=_validate_output_path,
        help=help_text,
    )


def _combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` in the given order."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _create_condition_option(name: str, help_text: str) -> Decorator:
    return click.option(
        name, multiple=True, type=Condition.parse, metavar="CONDITION", help=help_text
    )


def pop_dataclass[T](cls: type[T], arguments: dict[str, Any]) -> T:
    """Remove the options that are fields of `cls`, and return an instance with those given."""
    values = {field.name: arguments.pop(field.name) for field in fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: value for name, value in values.items() if value is not None})


def create_dataset_option(help_text: str) -> Decorator:
    """Return the repeatable `--photos DATASET` option."""
    return click.option(
        "--photos",
        "dataset_paths",
        multiple=True,
        type=EXISTING_PATH,
        metavar="DATASET",
        help=help_text,
    )


datasets_argument = click.argument(
    "dataset_paths", metavar="DATASET...", nargs=-1, required=True, type=EXISTING_PATH
)
bundle_output_option = _create_output_option("The bundle to write.")
initial_samples_option = click.option(
    "--lessons",
    "samples_per_class",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Include N samples per class, which a new device learns at its first start.",
)
model_option = click.option(
    "--model",
    type=click.Choice(MODEL_NAMES, case_sensitive=False),
    default="accurate",
    show_default=True,
    help="Whether SigLIP 2's image encoder is beside the network (accurate) or not (fast).",
)
bundle_options = _combine_options(
    bundle_output_option,
    click.option(
        "--backbone",
        default="densenet201",
        show_default=True,
        help="densenet121, densenet169, densenet201 or inception_v3; "
        "for `bundle` also dinov2, siglip2 or a timm model name.",
    ),
    click.option(
        "--last-layer",
        "last_block_only",
        is_flag=True,
        help="Use only the global average pool of a DenseNet's last block.",
    ),
    click.option("--learner", type=click.Choice(VARIANTS), default="metric", show_default=True),
    click.option(
        "--mask/--no-mask", "use_mask", default=True, help="Drop the least important features."
    ),
    initial_samples_option,
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
weights_option = click.option(
    "--weights", "weights_path", type=EXISTING_PATH, help="A directory with the backbone's weights."
)
selection_options = _combine_options(
    _create_condition_option(
        "--include",
        "Use only the exported images that match, as in device=NAME,source=taught|corrected,"
        "since=DATE,before=DATE. Every term is optional. Repeat the option for alternatives.",
    ),
    _create_condition_option("--exclude", "Do not use the exported images that match."),
    _create_condition_option(
        "--hold-out", "Move the exported images that match to the test split."
    ),
    click.option(
        "--unreviewed",
        "use_unreviewed",
        is_flag=True,
        help="Also use customers' corrections that no technician has reviewed.",
    ),
)
report_options = _combine_options(
    _create_output_option("The HTML report to write. The JSON report gets the same stem."),
    click.option(
        "--cache",
        "cache_directory",
        type=click.Path(file_okay=False, path_type=Path),
        callback=_validate_cache_directory,
        help="Cache features and exported networks in this directory.",
    ),
)
