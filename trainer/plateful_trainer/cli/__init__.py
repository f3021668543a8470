"""The `plateful-train` command line. Each command imports PyTorch only when it runs."""

from importlib.util import find_spec

import click

from plateful import __version__
from plateful.cli import CommandGroup
from plateful_trainer.cli import bundles, finetune, inspection, regions, reports


@click.group(
    cls=CommandGroup,
    commands=[c for m in (bundles, finetune, inspection, reports, regions) for c in m.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Build and evaluate the bundles that Plateful devices serve.

    A DATASET is a directory of class directories, a directory with train/ and test/, Food-101,
    UECFOOD, images with VOC, YOLO, COCO, CVAT or LabelMe annotations, a CSV file, or what
    `plateful export` writes. Several datasets are merged.
    """
    if not find_spec("sklearn") or not find_spec("timm"):
        raise click.ClickException('the trainer is not installed: pip install ".[trainer]"')
