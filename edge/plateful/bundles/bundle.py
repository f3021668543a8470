"""The bundle: one ZIP file with the networks and settings that a device needs.

docs/formats.md specifies the format.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
from PIL import Image

from plateful.bundles.detector import DETECTOR_ROLE, DetectorModel
from plateful.bundles.networks import IMAGE_ENCODER_ROLE, Blob, ImageEncoder, Network
from plateful.domain import names
from plateful.domain.arrays import BoolArray, FloatArray, NamedArrays, PixelArray
from plateful.errors import BadBundle
from plateful.formats.archives import ArchiveFormat, ArchiveReader, ArchiveWriter
from plateful.imaging.decode import ImageSource
from plateful.imaging.preprocess import decode_network_input
from plateful.learning.concatenation import fuse_embeddings
from plateful.learning.settings import LearnerSettings
from plateful.system.files import write_file_atomically

_ValueT = TypeVar("_ValueT")
_JsonObject = dict[str, Any]
BUNDLE_FORMAT: ArchiveFormat[_JsonObject] = ArchiveFormat("bundle", 2, _JsonObject, BadBundle)
"""The manifest is read as plain JSON, so that a copy keeps its format version and every key."""
_MODEL_SUFFIX, _INT8_MODEL_SUFFIX, _ARRAYS_SUFFIX = ".onnx", ".int8.onnx", ".safetensors"
_ARRAY_PREFIXES = "input/", "output/", "parameter/"
"""The name prefixes of a network's reference inputs, reference outputs and parameters."""
_PLAN_PREFIX, _ASSET_PREFIX = "engines/", "assets/"
_TRAINING_IMAGES_MEMBER = "training_images.sha256"


@dataclass(frozen=True)
class Provenance:
    """How a bundle was made. The field names are JSON keys, and every field is optional."""

    dataset_digest: str = ""
    settings: _JsonObject = field(default_factory=dict)
    seed: int | None = None
    metrics: _JsonObject = field(default_factory=dict)
    date: str = ""
    """An RFC 3339 timestamp."""
    parent: str = ""
    """The hex SHA-256 of the bundle from which training continued."""


@dataclass(frozen=True)
class BundleManifest:
    """The settings of a whole bundle. The field names are JSON keys of `manifest.json`."""

    model: str
    licence: str
    learner: LearnerSettings = field(default_factory=LearnerSettings)
    lessons: tuple[str, ...] = ()
    """The label of each initial sample, which a new device learns at its first start."""
    release: int = 0
    provenance: Provenance | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.release < 2**32:
            raise ValueError(f"expected 0 <= release < 2**32, got release={self.release}")


@dataclass(frozen=True)
class _NetworkEntry:
    """One element of the manifest's `networks`. Its index names its members."""

    name: str
    role: str
    settings: _JsonObject


@dataclass(frozen=True, eq=False)
class Bundle:
    """A validated bundle file. Models, assets and samples are read from `path` on demand.

    Its features are those of `encoders` end to end, and its embedding is their weighted
    concatenation.
    """

    path: Path
    manifest: BundleManifest
    encoders: tuple[ImageEncoder, ...]
    other_networks: tuple[Network, ...]
    """The networks whose role is not to compute embeddings."""
    assets: Mapping[str, Blob]
    detector: DetectorModel | None = None
    """The first detector of `other_networks`. Without one, a device uses the default."""

    @property
    def mask(self) -> BoolArray:
        """The masks of all encoders, end to end."""
        return np.concatenate([encoder.mask for encoder in self.encoders])

    @cached_property
    def feature_columns(self) -> list[slice]:
        """The columns of each encoder in the bundle's features."""
        widths = [len(encoder.mask) for encoder in self.encoders]
        return [slice(sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]

    def with_mask(self, mask: BoolArray) -> "Bundle":
        """Return a copy, in memory only, that selects the features in `mask`."""
        pairs = zip(self.encoders, self.feature_columns, strict=True)
        return replace(self, encoders=tuple(replace(e, mask=mask[columns]) for e, columns in pairs))

    @property
    def min_image_side(self) -> int:
        """The shorter side, in pixels, below which some encoder would upscale an image."""
        return max(encoder.min_image_side for encoder in self.encoders)

    def preprocess_source(self, source: ImageSource) -> list[PixelArray]:
        """Decode `source` once, and return a batch of one image for each encoder."""
        return self.preprocess_images([decode_network_input(source, self.min_image_side)])

    def preprocess_images(self, images: Sequence[Image.Image]) -> list[PixelArray]:
        """Return a batch of the upright RGB `images` for each encoder, shared where it is equal."""
        preprocessings = [encoder.preprocessing for encoder in self.encoders]
        batches = {p: np.stack(list(map(p.preprocess_image, images))) for p in set(preprocessings)}
        return [batches[preprocessing] for preprocessing in preprocessings]

    def compute_embeddings(self, features: FloatArray) -> FloatArray:
        """Return the L2-normalized embedding of each row of the bundle's `features`."""
        pairs = zip(self.encoders, self.feature_columns, strict=True)
        return fuse_embeddings(
            [encoder.compute_embeddings(features[:, columns]) for encoder, columns in pairs],
            [encoder.settings.weight for encoder in self.encoders],
        )

    def share_engine_cache(self, detector: DetectorModel) -> DetectorModel:
        """Return a copy of `detector` that can use this bundle's prebuilt engines."""
        encoder = self.encoders[0]
        return replace(
            detector, read_prebuilt=encoder.read_prebuilt, network_count=encoder.network_count
        )

    def read_initial_samples(self) -> Iterator[tuple[str, bytes]]:
        """Yield the label and the JPEG data of each initial sample."""
        with BUNDLE_FORMAT.open_reader(self.path) as archive:
            for index, label in enumerate(self.manifest.lessons):
                yield label, archive.read_member(_get_sample_member_name(index))

    def read_training_image_digests(self) -> set[bytes]:
        """Return the SHA-256 of each image that the networks were trained on, if recorded."""
        with (
            BUNDLE_FORMAT.open_reader(self.path) as archive,
            BUNDLE_FORMAT.translate_errors(self.path),
        ):
            if _TRAINING_IMAGES_MEMBER not in archive.digests:
                return set()
            lines = archive.read_member(_TRAINING_IMAGES_MEMBER).decode().split()
            return set(map(bytes.fromhex, lines))


def write_bundle(
    path: Path,
    manifest: BundleManifest,
    encoders: Sequence[ImageEncoder],
    initial_samples: Sequence[tuple[str, bytes]] = (),
    *,
    other_networks: Sequence[Network] = (),
    assets: Mapping[str, Blob] | None = None,
    training_image_digests: Collection[bytes] = (),
) -> Bundle:
    """Write a bundle to `path` atomically, in the latest format, and return it."""
    networks = [*(encoder.to_network() for encoder in encoders), *other_networks]
    manifest = replace(manifest, lessons=tuple(label for label, _ in initial_samples))
    with write_file_atomically(path) as file, ArchiveWriter(BUNDLE_FORMAT, file) as writer:
        network_keys = _write_networks(writer, networks)
        for name, asset in (assets or {}).items():
            writer.add_member(_ASSET_PREFIX + name, asset.read())
        for index, (_, jpeg) in enumerate(initial_samples):
            writer.add_member(_get_sample_member_name(index), jpeg)
        if training_image_digests:
            lines = (f"{digest.hex()}\n" for digest in sorted(training_image_digests))
            writer.add_member(_TRAINING_IMAGES_MEMBER, "".join(lines).encode())
        writer.finish(msgspec.to_builtins(manifest) | network_keys)
    return read_bundle(path)


def _write_networks(writer: ArchiveWriter[_JsonObject], networks: Sequence[Network]) -> _JsonObject:
    """Write the members of `networks`, and return their part of the manifest."""
    for index, network in enumerate(networks):
        _write_network(writer, _get_network_member_stem(index), network)
    return {"networks": [_NetworkEntry(n.name, n.role, n.settings) for n in networks]}


def _write_network(writer: ArchiveWriter[_JsonObject], stem: str, network: Network) -> None:
    writer.add_member(stem + _MODEL_SUFFIX, network.model.read())
    if network.int8_model:
        writer.add_member(stem + _INT8_MODEL_SUFFIX, network.int8_model.read())
    groups = network.reference_inputs, network.reference_outputs, network.parameters
    arrays = {
        prefix + name: np.asarray(array, order="C")
        for prefix, group in zip(_ARRAY_PREFIXES, groups, strict=True)
        for name, array in group.items()
    }
    writer.add_member(stem + _ARRAYS_SUFFIX, safetensors.numpy.save(arrays))


def add_detector(bundle: Bundle, detector: DetectorModel) -> Bundle:
    """Rewrite the file of `bundle` with `detector` in place of its own, unsigned, and return it."""
    other_networks = [n for n in bundle.other_networks if n.role != DETECTOR_ROLE]
    return write_bundle(
        bundle.path,
        bundle.manifest,
        bundle.encoders,
        list(bundle.read_initial_samples()),
        other_networks=[*other_networks, detector.to_network()],
        assets=bundle.assets,
        training_image_digests=bundle.read_training_image_digests(),
    )


def copy_bundle(
    bundle: Bundle,
    file: IO[bytes],
    release: int,
    plans: Iterable[Path] = (),
    comment: bytes = b"",
) -> None:
    """Write an unsigned copy of `bundle` to `file`, with `release` and the prebuilt `plans`.

    The copy keeps the format version, so every device that reads the original reads it too.
    """
    plan_paths = {_PLAN_PREFIX + plan.name: plan for plan in plans}
    with (
        BUNDLE_FORMAT.open_reader(bundle.path) as source,
        ArchiveWriter(BUNDLE_FORMAT, file) as writer,
    ):
        for name in source.digests:
            if name not in plan_paths:
                writer.add_member(name, source.read_member(name))
        for name, plan in plan_paths.items():
            writer.add_member(name, plan.read_bytes())
        writer.finish(source.manifest | {"release": release}, comment)


def read_bundle(path: Path, is_verified: bool = False) -> Bundle:
    """Return the bundle at `path`. Raise `BadBundle` if it is corrupt or inconsistent.

    Prebuilt engines are native code, so they are loaded only if the signature `is_verified`.
    """
    with BUNDLE_FORMAT.open_reader(path) as archive, BUNDLE_FORMAT.translate_errors(path):
        manifest = msgspec.convert(archive.manifest, BundleManifest)
        blobs = _list_blobs(archive, path)
        if archive.manifest["format"] == 1:
            networks = [_read_format_1_network(archive, manifest, blobs)]
        else:
            networks = _read_networks(archive, blobs)
        encoders = [ImageEncoder.from_network(n) for n in networks if n.role == IMAGE_ENCODER_ROLE]
        _validate_contents(manifest, encoders, blobs)
        detector = _find_detector(networks)
        model_digests = {encoder.model.sha256 for encoder in encoders}
        for name, digest in archive.digests.items():
            if digest in model_digests:
                archive.verify_member(name)
    plans = _select_by_prefix(blobs, _PLAN_PREFIX) if is_verified else {}

    def read_prebuilt(name: str) -> bytes:
        return plans[name].read() if name in plans else b""

    return Bundle(
        path,
        manifest,
        tuple(
            replace(encoder, read_prebuilt=read_prebuilt, network_count=len(encoders) + 1)
            for encoder in encoders
        ),
        tuple(network for network in networks if network.role != IMAGE_ENCODER_ROLE),
        _select_by_prefix(blobs, _ASSET_PREFIX),
        detector,
    )


def write_detector_file(path: Path, detector: DetectorModel) -> DetectorModel:
    """Write `detector` alone to `path`, atomically and in a bundle's layout, and return it."""
    with write_file_atomically(path) as file, ArchiveWriter(BUNDLE_FORMAT, file) as writer:
        writer.finish(_write_networks(writer, [detector.to_network()]))
    return read_detector_file(path)


def read_detector_file(path: Path) -> DetectorModel:
    """Return the detector that `write_detector_file` wrote. Raise `BadBundle` on failure."""
    with BUNDLE_FORMAT.open_reader(path) as archive, BUNDLE_FORMAT.translate_errors(path):
        (network,) = _read_networks(archive, _list_blobs(archive, path))
        return DetectorModel.from_network(network)


def _find_detector(networks: Iterable[Network]) -> DetectorModel | None:
    return next((DetectorModel.from_network(n) for n in networks if n.role == DETECTOR_ROLE), None)


def _list_blobs(archive: ArchiveReader[_JsonObject], path: Path) -> dict[str, Blob]:
    digests = archive.digests.items()
    return {name: Blob(partial(_read_member, path, name), digest) for name, digest in digests}


def _read_networks(archive: ArchiveReader[_JsonObject], blobs: Mapping[str, Blob]) -> list[Network]:
    entries = msgspec.convert(archive.manifest["networks"], list[_NetworkEntry])
    return [_read_network(archive, *pair, blobs) for pair in enumerate(entries)]


def _read_network(
    archive: ArchiveReader[_JsonObject], index: int, entry: _NetworkEntry, blobs: Mapping[str, Blob]
) -> Network:
    stem = _get_network_member_stem(index)
    arrays = _read_arrays(archive, stem + _ARRAYS_SUFFIX)
    inputs, outputs, parameters = (_select_by_prefix(arrays, p) for p in _ARRAY_PREFIXES)
    model, int8_model = blobs[stem + _MODEL_SUFFIX], blobs.get(stem + _INT8_MODEL_SUFFIX)
    return Network(
        entry.name, entry.role, entry.settings, model, inputs, outputs, int8_model, parameters
    )


def _read_format_1_network(
    archive: ArchiveReader[_JsonObject], manifest: BundleManifest, blobs: Mapping[str, Blob]
) -> Network:
    """Return the only network of format 1, whose settings are top-level keys of the manifest."""
    arrays = _read_arrays(archive, "arrays.safetensors")
    return Network(
        manifest.model,
        IMAGE_ENCODER_ROLE,
        archive.manifest | {"spread": manifest.learner.spread},
        blobs["graph.onnx"],
        {"pixels": arrays["reference_pixels"]},
        {"features": arrays["reference_features"]},
        blobs.get("graph.int8.onnx"),
        {"mask": arrays["mask"]},
    )


def _validate_contents(
    manifest: BundleManifest, encoders: Sequence[ImageEncoder], member_names: Collection[str]
) -> None:
    if not encoders:
        raise ValueError(f"expected at least 1 network with role={IMAGE_ENCODER_ROLE!r}, got 0")
    embedding_size = sum(encoder.embedding_size for encoder in encoders)
    member_widths = [member.width for member in manifest.learner.members]
    if member_widths and sum(member_widths) != embedding_size:
        raise ValueError(
            f"expected member widths that sum to the {embedding_size} selected features, "
            f"got {member_widths}"
        )
    for index, label in enumerate(manifest.lessons):
        if not names.normalize_name(label) or _get_sample_member_name(index) not in member_names:
            raise ValueError(f"initial sample {index} has no label or no image: label={label!r}")


def _read_member(path: Path, name: str) -> bytes:
    with BUNDLE_FORMAT.open_reader(path) as archive:
        return archive.read_member(name)


def _read_arrays(archive: ArchiveReader[_JsonObject], name: str) -> NamedArrays:
    try:
        return safetensors.numpy.load(archive.read_member(name))
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{name}: {error}") from None


def _select_by_prefix(values: Mapping[str, _ValueT], prefix: str) -> dict[str, _ValueT]:
    """Return the entries whose key starts with `prefix`, without that prefix."""
    return {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix)
    }


def _get_network_member_stem(index: int) -> str:
    return f"networks/{index}"


def _get_sample_member_name(index: int) -> str:
    return f"lessons/{index}.jpg"
