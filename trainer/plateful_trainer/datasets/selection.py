"""Conditions on where a sample came from, which filter a dataset or define its test split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import get_args

from plateful.domain import names
from plateful.domain.catalog import SampleSource
from plateful.errors import BadRequest
from plateful_trainer.datasets.records import ImageRecord, Origin
from plateful_trainer.reporting.progress import log_message


@dataclass(frozen=True)
class Condition:
    """A conjunction of terms. An image with no recorded origin matches none."""

    text: str
    device: str | None = None
    source: str | None = None
    since: float | None = None
    """In Unix seconds, and inclusive."""
    before: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Return the condition of comma-separated terms, such as `device=a,since=2027-01-01`."""
        terms: dict[str, str] = {}
        for key, _, value in (term.strip().partition("=") for term in text.split(",")):
            if key not in ("device", "source", "since", "before") or key in terms or not value:
                raise ValueError(
                    "expected device=NAME, source=SOURCE, since=DATE or before=DATE, "
                    f"each at most once and separated by commas, got {text!r}"
                )
            terms[key] = value
        if (source := terms.get("source")) not in (None, *get_args(SampleSource)):
            raise ValueError(f"expected source taught or corrected, got {source!r}")
        since, before = (
            datetime.fromisoformat(terms[key]).timestamp() if key in terms else None
            for key in ("since", "before")
        )
        return cls(text, terms.get("device"), source, since, before)

    def matches(self, origin: Origin | None) -> bool:
        """Return whether every term holds for `origin`."""
        if origin is None:
            return False
        time = origin.time
        return (
            self.device in (None, origin.device_name)
            and self.source in (None, origin.source)
            and (self.since is None or (time is not None and time >= self.since))
            and (self.before is None or (time is not None and time < self.before))
        )


@dataclass(frozen=True)
class Selection:
    """Which images to use and to hold out. Any one condition of a sequence suffices."""

    include: Sequence[Condition] = ()
    exclude: Sequence[Condition] = ()
    hold_out: Sequence[Condition] = ()
    use_unreviewed: bool = False
    """Whether to use customers' corrections that no technician has reviewed."""

    @property
    def settings(self) -> dict[str, object]:
        """The form that a bundle's provenance records."""
        conditions = {"include": self.include, "exclude": self.exclude, "hold_out": self.hold_out}
        texts = {name: [c.text for c in values] for name, values in conditions.items()}
        return {**texts, "use_unreviewed": self.use_unreviewed}

    def apply(self, records: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Return the selected `records`, with the held-out ones in the test split."""
        self._validate_conditions(records)
        trusted = [
            r for r in records if self.use_unreviewed or not (r.origin and r.origin.unreviewed)
        ]
        selected = [
            replace(record, split="test") if _matches_any(self.hold_out, record) else record
            for record in trusted
            if (not self.include or _matches_any(self.include, record))
            and not _matches_any(self.exclude, record)
        ]
        if count := len(records) - len(trusted):
            corrections = names.format_count(count, "unreviewed correction")
            log_message(f"Excluded {corrections}; --unreviewed includes them")
        if count := len(trusted) - len(selected):
            log_message(f"Excluded {names.format_count(count, 'image')} by --include or --exclude")
        return selected

    def _validate_conditions(self, records: Sequence[ImageRecord]) -> None:
        """Reject a misspelt device, and an inclusion or a hold-out that matches nothing."""
        devices = sorted({record.origin.device_name for record in records if record.origin})
        for condition in (*self.include, *self.exclude, *self.hold_out):
            if not devices:
                raise BadRequest(f"{condition.text!r} needs a pack, or an export with a manifest")
            if condition.device not in (None, *devices):
                raise BadRequest(
                    f"no image has device={condition.device!r}; the devices: {devices}"
                )
        for conditions in filter(None, (self.include, self.hold_out)):
            if not any(_matches_any(conditions, record) for record in records):
                raise BadRequest(f"no image matches {' or '.join(c.text for c in conditions)}")


def _matches_any(conditions: Sequence[Condition], record: ImageRecord) -> bool:
    return any(condition.matches(record.origin) for condition in conditions)
