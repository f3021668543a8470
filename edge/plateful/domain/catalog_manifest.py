"""A catalog as devices exchange it: its manifest, its digest, and the delta between two.

The digest covers what a sync makes equal. It omits a sample's file name and provenance, and name
embeddings. The fields of these dataclasses are JSON keys of `catalog.proto`.
"""

import hashlib
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, TypeVar

import msgspec

from plateful import limits
from plateful.domain import names
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import SampleSource
from plateful.domain.detections import Box
from plateful.domain.zero_shot import validate_name_embedding
from plateful.errors import BadRequest, StaleRevision

T = TypeVar("T")
_Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
_ClassId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]
_INDEX_DIGEST_BYTES = 8
"""A collision cannot corrupt a device, which verifies the full digest of the patched manifest."""
_UUID_BYTES = _IMAGE_ID_BYTES = 16
_INDEX_ENTRY_BYTES = _UUID_BYTES + 2 * _INDEX_DIGEST_BYTES
_encode_canonically = msgspec.json.Encoder(order="deterministic").encode

SampleKey = tuple[str, tuple[tuple[Box, str], ...]]


@dataclass(frozen=True)
class ManifestSample:
    """A reviewed sample. `sha256` is that of its stored JPEG."""

    sha256: _Sha256
    boxes: tuple[tuple[Box, _Sha256], ...] = ()
    """Of a tray: each box, with the SHA-256 of its crop."""
    name: Annotated[str, msgspec.Meta(max_length=limits.MAX_IMAGE_NAME_LENGTH)] = ""
    time: Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_TIME_SECONDS)] | None = None
    source: SampleSource | None = None

    @property
    def key(self) -> SampleKey:
        """The value that is equal for copies of this sample."""
        return self.sha256, self.boxes


@dataclass(frozen=True)
class ManifestClass:
    """A class. `id` is its id on the source."""

    id: _ClassId
    label: str
    attributes: Attributes
    samples: tuple[ManifestSample, ...] = ()
    name_embedding: bytes = b""

    def compute_digests(self) -> tuple[bytes, bytes]:
        """Return the SHA-256 of the label and attributes, and that of the samples."""
        definition = self.id, self.label, self.attributes.to_values()
        return _hash_value(definition), _hash_value(sorted({s.key for s in self.samples}))


@dataclass(frozen=True)
class ManifestMenu:
    """A menu, with its classes in order."""

    name: str
    class_ids: tuple[str, ...]

    def compute_digest(self) -> bytes:
        """Return the SHA-256 of the name and the classes."""
        return _hash_value([self.name, self.class_ids])


@dataclass(frozen=True)
class Manifest:
    """A whole catalog, without its images."""

    classes: tuple[ManifestClass, ...] = ()
    menus: tuple[ManifestMenu, ...] = ()
    default_menu: str = ""
    removed_classes: dict[_ClassId, str] = field(default_factory=dict)
    """By id, the class that each was merged into, or "" if it was withdrawn."""

    def validate(self) -> None:
        """Raise `BadInput` unless a device can have this catalog."""
        class_ids = {entry.id for entry in self.classes}
        class_names = [entry.label for entry in self.classes]
        menu_names = [menu.name for menu in self.menus]
        for name in (*class_names, *menu_names):
            if name != names.normalize_name(name):
                raise BadRequest(f"the catalog's name {name!r} is not normalised")
        _check_unique("class id", (entry.id for entry in self.classes))
        _check_unique("label", map(names.compute_name_key, class_names))
        _check_unique("menu", map(names.compute_name_key, menu_names))
        for menu in self.menus:
            _check_unique(f"class on the menu {menu.name!r}", menu.class_ids)
            if not class_ids.issuperset(menu.class_ids):
                raise BadRequest(f"the menu {menu.name!r} has a class that the catalog lacks")
        if self.default_menu not in ("", *menu_names):
            raise BadRequest(f"the catalog lacks its default_menu={self.default_menu[:50]!r}")
        for entry in self.classes:
            if entry.attributes != remove_site_attributes(entry.attributes):
                raise BadRequest(f"{entry.label!r} has a pinned price, or a currency and no price")
            if entry.name_embedding:
                validate_name_embedding(entry.name_embedding)
        count = sum(len(entry.samples) or 1 for entry in self.classes)
        if count > limits.MAX_LEARN_IMAGES:
            raise BadRequest(
                f"expected at most {limits.MAX_LEARN_IMAGES} samples and empty classes in a "
                f"catalog, got {count}"
            )


@dataclass(frozen=True)
class ManifestDelta:
    """The edits that turn a device's copy of a catalog into the manifest with `digest`."""

    digest: str
    changed: Manifest
    """The new and changed classes and menus, and the removed classes that the device has."""
    same_sample_ids: tuple[str, ...]
    """The changed classes whose samples are omitted, as the device has them."""
    absent_ids: tuple[str, ...]
    menu_names: tuple[str, ...]
    """All menus, including the unchanged ones."""

    def apply_to(self, base: Manifest) -> Manifest:
        """Return the patched `base`, or raise `StaleRevision` if the delta is for another."""
        classes = {entry.id: entry for entry in base.classes}
        same_sample_ids = classes.keys() & self.same_sample_ids
        for entry in self.changed.classes:
            samples = classes[entry.id].samples if entry.id in same_sample_ids else entry.samples
            classes[entry.id] = replace(entry, samples=samples)
        for class_id in self.absent_ids:
            classes.pop(class_id, None)
        menus = {menu.name: menu for menu in (*base.menus, *self.changed.menus)}
        manifest = replace(
            self.changed,
            classes=tuple(classes.values()),
            menus=tuple(menus[name] for name in self.menu_names if name in menus),
        )
        if IndexedManifest(manifest).digest != self.digest:
            raise StaleRevision("the device's catalog changed during the sync; run it again")
        return manifest


class IndexedManifest:
    """A manifest with its digests. A device's index lets a client compute the delta for it."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        digests = {entry.id: entry.compute_digests() for entry in manifest.classes}
        menu_digests = [menu.compute_digest() for menu in manifest.menus]
        content = sorted(digests.values()), sorted(menu_digests), manifest.default_menu
        self.digest = _hash_value(content).hex()
        self._class_digests = {
            uuid.UUID(class_id).bytes: b"".join(part[:_INDEX_DIGEST_BYTES] for part in parts)
            for class_id, parts in digests.items()
        }
        self._menu_digests = [digest[:_INDEX_DIGEST_BYTES] for digest in menu_digests]

    def encode_index(self, other_ids: Iterable[str] = ()) -> tuple[bytes, bytes]:
        """Return the class index and the menu index. `other_ids` are listed with a zero digest."""
        digests = {uuid.UUID(i).bytes: bytes(2 * _INDEX_DIGEST_BYTES) for i in other_ids}
        entries = (key + digest for key, digest in (digests | self._class_digests).items())
        return b"".join(entries), b"".join(self._menu_digests)

    def compute_delta(self, class_index: bytes, menu_index: bytes) -> ManifestDelta:
        """Return the delta to this manifest, for a device with these indices."""
        manifest, classes, same_sample_ids = self.manifest, [], []
        device_digests = {
            entry[:_UUID_BYTES]: entry[_UUID_BYTES:]
            for entry in _split_bytes(class_index, _INDEX_ENTRY_BYTES)
        }
        for entry, (key, digest) in zip(manifest.classes, self._class_digests.items(), strict=True):
            if (device_digest := device_digests.pop(key, b"")) == digest:
                continue
            if device_digest[_INDEX_DIGEST_BYTES:] == digest[_INDEX_DIGEST_BYTES:]:
                same_sample_ids.append(entry.id)
                entry = replace(entry, samples=())
            classes.append(entry)
        other_ids = {str(uuid.UUID(bytes=key)): any(d) for key, d in device_digests.items()}
        device_menus = set(_split_bytes(menu_index, _INDEX_DIGEST_BYTES))
        menus = zip(manifest.menus, self._menu_digests, strict=True)
        changed = Manifest(
            tuple(classes),
            tuple(menu for menu, digest in menus if digest not in device_menus),
            manifest.default_menu,
            {i: target for i, target in manifest.removed_classes.items() if i in other_ids},
        )
        return ManifestDelta(
            self.digest,
            changed,
            tuple(same_sample_ids),
            tuple(class_id for class_id, is_synced in other_ids.items() if is_synced),
            tuple(menu.name for menu in manifest.menus),
        )


def remove_site_attributes(attributes: Attributes) -> Attributes:
    """Return `attributes` without the pinned price, and without a currency that has no price."""
    if not attributes.pinned_price and (attributes.price or not attributes.currency):
        return attributes
    return replace(attributes, pinned_price="", currency=attributes.price and attributes.currency)


def encode_image_id(sha256: str) -> bytes:
    """Return a prefix of the digest, so short that a list of every image fits in one response."""
    return bytes.fromhex(sha256)[:_IMAGE_ID_BYTES]


def decode_json(encoded: bytes, value_type: type[T]) -> T:
    """Return the manifest or the delta in `encoded`, or raise `BadRequest`."""
    if len(encoded) > limits.MAX_MANIFEST_BYTES:
        raise BadRequest(
            f"expected a manifest of at most {limits.MAX_MANIFEST_BYTES} bytes, got {len(encoded)}"
        )
    try:
        return msgspec.json.decode(encoded, type=value_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"the catalog's manifest is invalid: {error}") from None


def _hash_value(value: object) -> bytes:
    return hashlib.sha256(_encode_canonically(value)).digest()


def _split_bytes(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data) - size + 1, size)]


def _check_unique(kind: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise BadRequest(f"the catalog has the {kind} {value!r} {count} times")
