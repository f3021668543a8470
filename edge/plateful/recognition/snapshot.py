"""`Snapshot`: the immutable state that Classify reads, with no lock and no SQL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property

import numpy as np

from plateful.domain import names
from plateful.domain.arrays import BoolArray, FloatArray, IntArray
from plateful.domain.attributes import normalize_gtin
from plateful.domain.catalog import ALL_CLASSES_MENU, BACKGROUND_LABEL, ClassRecord, Menu, Tray
from plateful.errors import MenuNotFound
from plateful.inference.extractor import Extractor
from plateful.learning import online
from plateful.learning.classifier import Predictor
from plateful.learning.gallery import ClassSamples
from plateful.learning.online import BaseModel
from plateful.learning.settings import LearnerSettings
from plateful.learning.zero_shot import NameStatus, assess_names
from plateful.recognition.background import Background

HEAD_CACHE_VERSION = 5
"""Raise this when the same trays give another detection head, so that cached ones are refitted."""

HeadTray = tuple[bytes, tuple[int | None, ...]]
"""The `digest` and `class_ids` that a tray had when the detection head was fitted."""


@dataclass(frozen=True, eq=False)
class _PinnedBackground(Background):
    """A background whose detection head is still the one for `pinned_trays`."""

    pinned_trays: list[Tray]

    @cached_property
    def training_trays(self) -> list[Tray]:
        return self.pinned_trays


class _UnfittedBackground(_PinnedBackground):
    """A background with no detection head, because the detector network was not loaded."""


@dataclass(frozen=True)
class Snapshot:
    """The catalog, the samples and the fitted models at one revision."""

    extractor: Extractor
    revision: int = 0
    classes: tuple[ClassRecord, ...] = ()
    """In the order of the classifier's class indices, which depends only on images and names."""
    gallery: tuple[ClassSamples, ...] = ()
    """The samples of each of `classes`. A class that is recognised by name may have none."""
    menus: Mapping[str, Menu] = field(default_factory=dict)
    """By name key."""
    classifier: Predictor | None = None
    background: Background | None = None
    head_weights: FloatArray | None = None
    """The detection head that was fitted to `background.training_trays`."""
    catalog: tuple[ClassRecord, ...] = ()
    """Every listed class by name key, those with no samples and the background included."""
    base_model: BaseModel | None = None
    """`classifier` without its online updates."""
    trusted: "Snapshot | None" = None
    """This snapshot without the unreviewed samples, or None if there are none; see `trust`."""
    default_menu: str = ""
    """The name of the menu for requests that name none; empty for all classes."""

    @property
    def is_refit_pending(self) -> bool:
        """Whether a model is not fitted to all samples yet, so that predictions may change."""
        return self.is_classifier_pending or self.is_head_pending

    @property
    def is_classifier_pending(self) -> bool:
        """Whether `classifier` has online updates that the next refit replaces."""
        base = self.base_model
        return bool(base and online.count_pending_samples(self.gallery, base.revision))

    @property
    def is_head_pending(self) -> bool:
        """Whether the next refit replaces `head_weights`."""
        return isinstance(self.background, _PinnedBackground)

    @property
    def is_head_missing(self) -> bool:
        """Whether trays that a fitted head should reflect have had to wait for the detector."""
        return isinstance(self.background, _UnfittedBackground)

    def without_head(self) -> "Snapshot":
        """Return a copy that `is_head_missing`, if it has a background."""
        background = self.background and _UnfittedBackground(
            self.background.class_record, self.background.samples, self.background.trays, []
        )
        return replace(self, background=background, head_weights=None)

    def with_base_model(self, base: BaseModel | None) -> "Snapshot":
        """Return a copy whose classifier is `base`, with the later samples and the names."""
        classifier = online.apply_online_updates(base, self.gallery, self.settings)
        return replace(self, base_model=base, classifier=classifier)

    @property
    def head_trays(self) -> list[HeadTray]:
        """The trays that `head_weights` is fitted to."""
        trays = self.background.training_trays if self.background else []
        return [(tray.digest, tray.class_ids) for tray in trays]

    def pin_head_trays(self, head_trays: Sequence[HeadTray]) -> "Snapshot | None":
        """Return a copy whose head is for `head_trays`; None if one, or its class, was removed."""
        if not (background := self.background):
            return None
        trays, pinned_trays = {tray.digest: tray for tray in background.trays}, []
        for digest, class_ids in head_trays:
            if digest not in trays or any(i and i not in self.class_indices for i in class_ids):
                return None
            pinned_trays.append(replace(trays[digest], class_ids=class_ids))
        arguments = background.class_record, background.samples, background.trays
        return replace(self, background=_PinnedBackground(*arguments, pinned_trays))

    def unpin_head_trays(self) -> "Snapshot":
        """Return a copy whose head is for the current trays. Its `head_weights` are unset."""
        background = self.background and Background(
            self.background.class_record, self.background.samples, self.background.trays
        )
        return replace(self, background=background, head_weights=None)

    @cached_property
    def currency(self) -> str:
        """The currency of the device's prices, or empty if it is unspecified."""
        return next(filter(None, (record.attributes.currency for record in self.catalog)), "")

    @property
    def settings(self) -> LearnerSettings:
        """The bundle's learner settings."""
        return self.extractor.bundle.manifest.learner

    @property
    def classes_with_background(self) -> list[tuple[ClassRecord, ClassSamples]]:
        """Each class with its samples, and the background class last."""
        pairs = list(zip(self.classes, self.gallery, strict=True))
        if self.background:
            pairs.append((self.background.class_record, self.background.samples))
        return pairs

    @cached_property
    def class_indices(self) -> dict[int, int]:
        """By class id, the index in `classes` and `gallery`."""
        return {record.id: index for index, record in enumerate(self.classes)}

    @cached_property
    def class_groups(self) -> IntArray | None:
        """For each of `classes`, the first index with the same SKU and price; None if all differ.

        Such classes are one product in different packaging, so a bill need not tell them apart.
        """
        groups, first_indices = [], dict[tuple[str, Decimal | None], int]()
        for index, record in enumerate(self.classes):
            sku, price = record.attributes.sku, record.attributes.resolve_price().price
            key = sku, Decimal(price) if price else None
            groups.append(first_indices.setdefault(key, index) if sku else index)
        return np.array(groups) if len(set(groups)) < len(groups) else None

    @cached_property
    def classes_by_barcode(self) -> dict[str, ClassRecord]:
        """The listed classes, with or without samples, by 14-digit GTIN."""
        return {
            normalize_gtin(barcode): record
            for record in self.catalog
            if names.compute_name_key(record.label) != BACKGROUND_LABEL
            for barcode in record.attributes.barcodes
        }

    @cached_property
    def trusted_indices(self) -> IntArray:
        """For each class of `trusted`, its index in `classes`."""
        records = self.trusted.classes if self.trusted else ()
        return np.array([self.class_indices[record.id] for record in records], int)

    @cached_property
    def name_statuses(self) -> Sequence[NameStatus | None]:
        """For each of `classes`, whether its name is sufficient; None if it has no embedding."""
        return assess_names(self.gallery, self.settings)

    @property
    def classifier_cache_key(self) -> str:
        """A digest of every input of `classifier`, once no refit is pending."""
        return online.compute_cache_key(self.gallery, self.revision, self.settings)

    @property
    def head_cache_key(self) -> str:
        """A digest of every input of `head_weights`; empty if there is no background."""
        if not self.background:
            return ""
        return f"{HEAD_CACHE_VERSION} {self.extractor.detector.cache_key} {self.background.digest}"

    def get_menu_indices(self, menu: Menu) -> list[int]:
        """Return the class indices of `menu`, without the classes that are not in `classes`."""
        return [self.class_indices[i] for i in menu.class_ids if i in self.class_indices]

    def get_menu_mask(self, menu_name: str) -> BoolArray | None:
        """Return which classes are on the menu, or None if it selects all classes."""
        menu = self.get_menu(menu_name)
        return self._menu_masks[menu.key] if menu else None

    def get_menu(self, name: str) -> Menu | None:
        """Return the menu for a request, or None for all classes; or raise `MenuNotFound`."""
        if not (name := name or self.default_menu):
            return None
        menu = self.menus.get(names.compute_name_key(name, "menu"))
        if menu is None and name != ALL_CLASSES_MENU:
            raise MenuNotFound(f"there is no menu {name!r}")
        return menu

    @cached_property
    def _menu_masks(self) -> dict[str, BoolArray]:
        indices = np.arange(len(self.classes))
        return {key: np.isin(indices, self.get_menu_indices(m)) for key, m in self.menus.items()}
