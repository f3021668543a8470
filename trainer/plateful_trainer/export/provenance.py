"""The record of how the trainer made a bundle."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from plateful import __version__
from plateful.bundles.bundle import Bundle, Provenance
from plateful.system.files import compute_file_sha256
from plateful_trainer.datasets.records import Dataset


def create_provenance(
    dataset: Dataset | None,
    settings: Mapping[str, Any],
    metrics: Mapping[str, float] | None = None,
    parent: Bundle | None = None,
) -> Provenance:
    """Return the provenance of a bundle that is made now. `settings` may hold the `seed`."""
    counts = {}
    if dataset:
        counts["class_count"] = len(dataset.classes)
        counts["training_image_count"] = len(dataset.train) + len(dataset.unlabelled)
        counts["validation_image_count"] = len(dataset.validation)
    return Provenance(
        dataset.digest if dataset else "",
        {name: value for name, value in settings.items() if name != "seed"}
        | {"trainer_version": __version__},
        settings.get("seed"),
        {**counts, **(metrics or {})},
        datetime.now(UTC).isoformat(timespec="seconds"),
        compute_file_sha256(parent.path) if parent else "",
    )
