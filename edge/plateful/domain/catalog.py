"""The catalog's records: classes, menus and annotated trays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from plateful.domain.attributes import Attributes
from plateful.domain.detections import Box

BACKGROUND_LABEL = "background"
"""The label, and the name key, of the class whose samples show what is never an item."""
ALL_CLASSES_MENU = "*"
"""In a request, overrides the default menu with all classes, unless a menu has this name."""


@dataclass(frozen=True)
class ClassRecord:
    """A listed class. `id` is its row on this device, and `uuid` its id in the API."""

    id: int
    key: str
    """`compute_name_key(label)`."""
    label: str
    attributes: Attributes
    sample_count: int
    uuid: str
    origin: str
    """Where the class was defined; empty for this device."""


@dataclass(frozen=True)
class Menu:
    """A named subset of the classes."""

    key: str
    name: str
    class_ids: list[int]


@dataclass(frozen=True)
class AttributesUpdate:
    """New values for `fields` of one class, or for those that are set if `fields` is empty."""

    label: str
    attributes: Attributes
    fields: Sequence[str] = ()


@dataclass(frozen=True)
class TrayBox:
    """One box of a stored tray, and the sample that was cropped from it if that is known."""

    box: Box
    """As fractions of the image's width and height."""
    crop_digest: bytes
    """The SHA-256 of the crop's stored image."""
    sample_id: int = 0
    label: str = ""
    class_uuid: str = ""


@dataclass(frozen=True)
class Tray:
    """A sample of the background class. An image of background alone has no boxes."""

    sample_id: int
    image_digest: bytes
    class_ids: tuple[int | None, ...]
    """For each box, the current class of its crop's sample, or None if that was removed."""
    digest: bytes
    """Identifies the image together with its boxes. With no boxes it is `image_digest`."""


SampleSource = Literal["taught", "corrected"]


@dataclass(frozen=True)
class SampleFilter:
    """Selects the samples that meet every condition that is set. Times are Unix seconds."""

    class_reference: str = ""
    since: int | None = None
    before: int | None = None
    actor: str = ""
    source: SampleSource | None = None
