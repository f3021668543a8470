"""Image fingerprints, which identify an image and its re-encoded or scaled copies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from plateful.bundles.bundle import Bundle
from plateful.bundles.networks import Blob
from plateful.domain.arrays import BoolArray

_HASH_BYTES, _BIT_BYTES = 35, 32
"""A perceptual hash is 256 bits, followed by the mean red, green and blue levels."""
_MAX_HAMMING_DISTANCE, _MAX_COLOR_DIFFERENCE = 20, 6
"""Measured on 881 training images of four datasets: the two closest images differ in 40 bits. Of
their copies at 30% of the size and JPEG quality 30, none differed by over 14 bits or 4 levels."""
_THUMBNAIL_SIDE = 64
_DCT_BASIS = np.cos(
    np.pi / _THUMBNAIL_SIDE * np.outer(np.arange(1, 17), np.arange(_THUMBNAIL_SIDE) + 0.5)
)
_MAX_COMPARED_PAIRS = 2**24
"""The size of one block of the distance matrix, which bounds its memory."""
_HASH_ASSET_PREFIX, _VALIDATION_ASSET_PREFIX = "training_hashes-", "validation_digests-"
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Fingerprint:
    """The hashes of one image in all of its forms, or the union of those of many images."""

    digests: frozenset[bytes] = frozenset()
    """The SHA-256 of the file, and of each JPEG that a device stores for it."""
    perceptual_hashes: frozenset[bytes] = frozenset()


def merge_fingerprints(fingerprints: Iterable[Fingerprint]) -> Fingerprint:
    """Return the union of `fingerprints`."""
    members = list(fingerprints)
    return Fingerprint(
        frozenset(digest for member in members for digest in member.digests),
        frozenset(value for member in members for value in member.perceptual_hashes),
    )


def compute_perceptual_hash(image: Image.Image) -> bytes:
    """Return the signs of 16 x 16 DCT coefficients, after PDQ (Meta, 2019), and the mean color."""
    thumbnail = image.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)
    coefficients = (_DCT_BASIS @ np.asarray(thumbnail.convert("L")) @ _DCT_BASIS.T).round(3)
    mean_color = np.asarray(thumbnail).mean(axis=(0, 1)).round().astype(np.uint8)
    return np.packbits(coefficients > np.median(coefficients)).tobytes() + mean_color.tobytes()


def find_duplicates(images: Sequence[Fingerprint], reference: Fingerprint) -> BoolArray:
    """Return whether each of `images` shares a digest with `reference`, or has a similar hash."""
    similar = _select_similar_hashes(
        list(merge_fingerprints(images).perceptual_hashes), list(reference.perceptual_hashes)
    )
    return np.array(
        [bool(i.digests & reference.digests or i.perceptual_hashes & similar) for i in images], bool
    )


def _select_similar_hashes(queries: Sequence[bytes], references: Sequence[bytes]) -> set[bytes]:
    reference_signs, reference_colors = _unpack_hashes(references)
    block_size, similar = max(_MAX_COMPARED_PAIRS // max(len(references), 1), 1), set[bytes]()
    for start in range(0, len(queries), block_size):
        signs, colors = _unpack_hashes(block := queries[start : start + block_size])
        min_product = 8 * _BIT_BYTES - 2 * _MAX_HAMMING_DISTANCE
        rows, columns = np.nonzero(signs @ reference_signs.T >= min_product)
        color_differences = np.abs(colors[rows] - reference_colors[columns]).max(axis=1)
        similar.update(block[row] for row in rows[color_differences <= _MAX_COLOR_DIFFERENCE])
    return similar


def _unpack_hashes(hashes: Sequence[bytes]) -> tuple[NDArray[np.float32], NDArray[np.int16]]:
    """Return the bits of each hash as -1 and 1, and its mean color."""
    rows = np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, _HASH_BYTES)
    bits = np.unpackbits(rows[:, :_BIT_BYTES], axis=1).astype(np.float32)
    return 2 * bits - 1, rows[:, _BIT_BYTES:].astype(np.int16)


def read_training_images(bundles: Iterable[Bundle]) -> Fingerprint:
    """Return the fingerprint of every image that `bundles` or their ancestors were trained on."""
    return merge_fingerprints(map(_read_bundle_fingerprint, bundles))


def _read_bundle_fingerprint(bundle: Bundle) -> Fingerprint:
    validation_digests = _read_asset_rows(bundle, _VALIDATION_ASSET_PREFIX, _DIGEST_BYTES)
    return Fingerprint(
        frozenset(bundle.read_training_image_digests() - validation_digests),
        _read_asset_rows(bundle, _HASH_ASSET_PREFIX, _HASH_BYTES),
    )


def _read_asset_rows(bundle: Bundle, prefix: str, row_bytes: int) -> frozenset[bytes]:
    assets = [blob.read() for name, blob in bundle.assets.items() if name.startswith(prefix)]
    return frozenset(
        data[end - row_bytes : end]
        for data in assets
        for end in range(row_bytes, len(data) + 1, row_bytes)
    )


@dataclass(frozen=True)
class TrainingHistory:
    """The images that a bundle and its ancestors have seen."""

    training_images: Fingerprint = Fingerprint()
    digests: frozenset[bytes] = frozenset()
    """Those of the training and the validation images, none of which a device's gate uses."""

    def create_assets(self) -> dict[str, Blob]:
        """Return what `read_training_images` needs, named so that a fusion can merge them."""
        rows_by_prefix = {
            _HASH_ASSET_PREFIX: self.training_images.perceptual_hashes,
            _VALIDATION_ASSET_PREFIX: self.digests - self.training_images.digests,
        }
        blobs = {p: Blob.from_bytes(b"".join(sorted(r))) for p, r in rows_by_prefix.items() if r}
        return {prefix + blob.sha256[:16]: blob for prefix, blob in blobs.items()}


def create_training_history(
    training_images: Fingerprint, validation_images: Fingerprint, parents: Sequence[Bundle]
) -> TrainingHistory:
    """Return the history of a bundle whose training continued from any `parents`."""
    trained_on = merge_fingerprints([training_images, read_training_images(parents)])
    inherited = (parent.read_training_image_digests() for parent in parents)
    return TrainingHistory(
        trained_on, trained_on.digests.union(validation_images.digests, *inherited)
    )
