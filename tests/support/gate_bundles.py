"""Bundles whose charge rates on the synthetic dishes differ by construction."""

from dataclasses import replace

from plateful.bundles.bundle import write_bundle

_UNRELATED_DIGEST = bytes(32)


def write_weak_bundle(source, path, feature_count=2):
    """Write `source` with so few features that it confuses some dishes; return `path`."""
    masked = source.with_mask(source.mask & (source.mask.cumsum() <= feature_count))
    return write_bundle(path, source.manifest, masked.encoders).path


def write_underconfident_bundle(source, path, training_image_digests=(_UNRELATED_DIGEST,)):
    """Write `source` with a softmax so flat that it charges nothing; return `path`."""
    manifest = replace(source.manifest, learner=replace(source.manifest.learner, sharpness=1.0))
    return write_bundle(
        path, manifest, source.encoders, training_image_digests=training_image_digests
    ).path
