"""Fusion of several bundles into one that lists all of their networks, unchanged."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from plateful import limits
from plateful.bundles.bundle import Bundle, BundleManifest, write_bundle
from plateful.bundles.networks import Blob, ImageEncoder
from plateful.errors import BadRequest
from plateful.inference.encoder_runner import open_encoder_runner
from plateful.learning.settings import Fusion, FusionMember, LearnerSettings

DEFAULT_TEMPLATE_MEASURE: Fusion = "n"
"""The similarity measure for decision templates (Aguilar, Bolaños and Radeva, ICIAP 2017).

Chosen on training images of groceries and dishes.
"""


def compute_member_weights(bundles: Sequence[Bundle]) -> list[float]:
    """Return the embedding norms that equalize the members' within-class variance."""
    inverse_spreads = np.array([1 / bundle.manifest.learner.spread for bundle in bundles])
    return [float(weight) for weight in np.sqrt(inverse_spreads / inverse_spreads.sum())]


def fuse_settings(bundles: Sequence[Bundle], rule: Fusion) -> LearnerSettings:
    """Return the learner settings for the fusion of `bundles` under `rule`."""
    members = [bundle.manifest.learner for bundle in bundles]
    if len(bundles) < 2 or any(settings.members for settings in members):
        raise BadRequest("expected at least 2 networks, none of which is a fusion itself")
    if len({(settings.variant, settings.budget) for settings in members}) > 1:
        raise BadRequest("the bundles have different learners; build them with the same --learner")
    return LearnerSettings(
        members[0].variant,
        members[0].budget,
        round(len(members) / sum(1 / settings.spread for settings in members), 6),
        min((settings.sharpness for settings in members if settings.sharpness), default=None),
        tuple(FusionMember(int(b.mask.sum()), b.manifest.learner.spread) for b in bundles),
        rule,
        _locate_text_aligned_columns(bundles),
    )


def _locate_text_aligned_columns(bundles: Sequence[Bundle]) -> tuple[int, int] | None:
    """Return those of the first member that has any, as columns of the fused embedding."""
    offset = 0
    for bundle in bundles:
        if columns := bundle.manifest.learner.text_aligned_columns:
            return offset + columns[0], offset + columns[1]
        offset += int(bundle.mask.sum())
    return None


def fuse_bundles(bundles: Sequence[Bundle], rule: Fusion, output_path: Path) -> Bundle:
    """Write and return the fused bundle, with the initial samples of the first member with any.

    It has the members' other networks, assets and training image digests too. Prebuilt engines
    are omitted, because they are native code and no signature has been verified.
    """
    learner, manifests = fuse_settings(bundles, rule), [bundle.manifest for bundle in bundles]
    if (total_bytes := sum(b.path.stat().st_size for b in bundles)) >= limits.MAX_BUNDLE_BYTES:
        raise BadRequest(
            f"the bundles total {total_bytes // limits.MIB} MiB; "
            f"the limit is {limits.MAX_BUNDLE_BYTES // limits.MIB} MiB"
        )
    manifest = BundleManifest(
        " + ".join(m.model for m in manifests),
        "; ".join(f"{m.model}: {m.licence}" for m in manifests),
        learner,
    )
    encoders = [
        encoder
        for bundle, weight in zip(bundles, compute_member_weights(bundles), strict=True)
        for encoder in _scale_encoders(bundle, weight)
    ]
    for encoder in encoders:  # Runs the reference check. A float CPU engine writes no cache file.
        open_encoder_runner(encoder, output_path.parent, "cpu", "float").engine.close()
    other_networks = {n.model.sha256: n for bundle in bundles for n in bundle.other_networks}
    return write_bundle(
        output_path,
        manifest,
        encoders,
        next((list(b.read_initial_samples()) for b in bundles if b.manifest.lessons), []),
        other_networks=list(other_networks.values()),
        assets=_merge_assets(bundles),
        training_image_digests={d for b in bundles for d in b.read_training_image_digests()},
    )


def _scale_encoders(bundle: Bundle, norm: float) -> list[ImageEncoder]:
    """Return the encoders of `bundle`, with weights in the same ratio whose L2 norm is `norm`."""
    total = math.hypot(*(encoder.settings.weight for encoder in bundle.encoders))
    return [
        replace(e, settings=replace(e.settings, weight=norm * (e.settings.weight / total)))
        for e in bundle.encoders
    ]


def _merge_assets(bundles: Sequence[Bundle]) -> dict[str, Blob]:
    assets: dict[str, Blob] = {}
    for bundle in bundles:
        for name, asset in bundle.assets.items():
            if assets.setdefault(name, asset).sha256 != asset.sha256:
                raise BadRequest(f"the bundles have different assets with name={name!r}")
    return assets
