"""The `inspect` command."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from plateful.cli.output import print_line
from plateful_trainer.cli.options import EXISTING_FILE, json_option


@click.command("inspect")
@click.argument("bundle_path", metavar="BUNDLE", type=EXISTING_FILE)
@json_option
def run_inspect(bundle_path: Path, as_json: bool) -> None:
    """Show a bundle's model, and how it was made. The signature is not verified."""
    from plateful.bundles.bundle import read_bundle
    from plateful.system.files import compute_file_sha256

    bundle = read_bundle(bundle_path)
    manifest = bundle.manifest
    record = {
        "sha256": compute_file_sha256(bundle_path),
        "model": manifest.model,
        "licence": manifest.licence,
        "release": manifest.release,
        "learner": manifest.learner.variant,
        "initial_samples": len(manifest.lessons),
        "training_image_digests": len(bundle.read_training_image_digests()),
        "provenance": asdict(manifest.provenance) if manifest.provenance else None,
    }
    if as_json:
        print_line(json.dumps(record))
    else:
        _print_fields(record)


def _print_fields(record: dict[str, object], indent: str = "") -> None:
    for name, value in record.items():
        title = f"{indent}{name.replace('_', ' ').capitalize()}"
        if isinstance(value, dict) and value:
            print_line(title)
            _print_fields(value, f"{indent}  ")
        else:
            value = "; ".join(map(str, value)) if isinstance(value, list) else value
            text = f"{value:.4g}" if isinstance(value, float) else value
            print_line(f"{title:27} {'none' if value in (None, '', {}) else text}")


COMMANDS = [run_inspect]
