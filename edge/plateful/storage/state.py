"""The `state` table: key-value records, such as the releases and the revocation list."""

from collections.abc import Iterable, Mapping
from sqlite3 import Connection

import msgspec

from plateful.domain.release_state import Releases, ReleaseState, Slot

_RELEASES_KEY = "releases"
_REJECTED_DIGESTS_KEY = "rejected releases"
_REJECTED_NUMBERS_KEY = "rejected release numbers"
REVOCATION_KEY_PREFIX = "revoked "
"""Followed by the SHA-256 of the certificate authority."""
_FAILED_START_COUNT = 99
"""Data format 2 stores `ReleaseState.FAILED` as this value of "unfinished_starts", or higher."""


class _SlotRecord(msgspec.Struct):
    """The stored form of a `Slot`. Its JSON keys are part of the data format."""

    digest: str = msgspec.field(name="sha256")
    release_number: int = msgspec.field(name="release")
    embedding_key: str = msgspec.field(name="extractor", default="")
    is_verified: bool = msgspec.field(name="signed", default=False)

    @classmethod
    def from_slot(cls, slot: Slot) -> "_SlotRecord":
        return cls(slot.sha256, slot.release, slot.extractor_key, slot.is_verified)

    def to_slot(self) -> Slot:
        return Slot(self.digest, self.release_number, self.embedding_key, self.is_verified)


class _ReleasesRecord(msgspec.Struct):
    """The stored form of `Releases`. Its JSON keys are part of the data format."""

    active_slot: _SlotRecord = msgspec.field(name="active")
    previous_slot: _SlotRecord | None = msgspec.field(name="previous", default=None)
    staged_slot: _SlotRecord | None = msgspec.field(name="staged", default=None)
    is_on_trial: bool = msgspec.field(name="on_trial", default=False)
    unfinished_start_count: int = msgspec.field(name="unfinished_starts", default=0)
    rolled_back_release: int = msgspec.field(name="left", default=0)
    rollback_cause: str = msgspec.field(name="fault", default="")


def get_value(db: Connection, key: str) -> bytes | None:
    """Return the value of `key`, or None if it has none."""
    row = db.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
    return bytes(row[0]) if row else None


def put_value(db: Connection, key: str, value: bytes) -> None:
    """Insert or replace the value of `key`."""
    db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (key, value))


def get_releases(db: Connection) -> Releases | None:
    """Return the stored releases with their rejections, or None before the first start."""
    if not (record := _get_releases_record(db)):
        return None
    state = ReleaseState.ON_TRIAL if record.is_on_trial else ReleaseState.COMMITTED
    start_count = record.unfinished_start_count
    if record.is_on_trial and start_count >= _FAILED_START_COUNT:
        state, start_count = ReleaseState.FAILED, 0
    digests, numbers = get_rejections(db)
    return Releases(
        record.active_slot.to_slot(),
        record.previous_slot.to_slot() if record.previous_slot else None,
        record.staged_slot.to_slot() if record.staged_slot else None,
        state,
        start_count,
        record.rolled_back_release,
        record.rollback_cause,
        digests,
        numbers,
    )


def put_releases(db: Connection, releases: Releases) -> None:
    """Store the slots and the state of `releases`. The stored rejections stay in effect."""
    if get_value(db, _REJECTED_DIGESTS_KEY) is None:
        put_rejections(db, *get_rejections(db))  # They derive from the record replaced below.
    record = _ReleasesRecord(
        _SlotRecord.from_slot(releases.active),
        _SlotRecord.from_slot(releases.previous) if releases.previous else None,
        _SlotRecord.from_slot(releases.staged) if releases.staged else None,
        releases.on_trial,
        _FAILED_START_COUNT
        if releases.state is ReleaseState.FAILED
        else releases.unfinished_start_count,
        releases.rolled_back_release,
        releases.rollback_cause,
    )
    put_value(db, _RELEASES_KEY, msgspec.json.encode(record))


def delete_releases(db: Connection) -> None:
    """Delete the slots. The rejections that `put_rejections` stored stay in effect."""
    db.execute("DELETE FROM state WHERE key = ?", (_RELEASES_KEY,))


def _get_releases_record(db: Connection) -> _ReleasesRecord | None:
    encoded = get_value(db, _RELEASES_KEY)
    return msgspec.json.decode(encoded, type=_ReleasesRecord) if encoded else None


def get_rejections(db: Connection) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the rejected digests and numbers, which outlive a restore that has no bundle."""
    encoded_digests = get_value(db, _REJECTED_DIGESTS_KEY)
    record = _get_releases_record(db) if encoded_digests is None else None
    if record and record.rolled_back_release:  # The rollback predates the list of digests.
        return (), (record.rolled_back_release,)
    return (
        msgspec.json.decode(encoded_digests or b"[]", type=tuple[str, ...]),
        msgspec.json.decode(get_value(db, _REJECTED_NUMBERS_KEY) or b"[]", type=tuple[int, ...]),
    )


def put_rejections(db: Connection, digests: Iterable[str], numbers: Iterable[int]) -> None:
    """Replace the stored rejections, dropping duplicates."""
    put_value(db, _REJECTED_DIGESTS_KEY, msgspec.json.encode(list(dict.fromkeys(digests))))
    put_value(db, _REJECTED_NUMBERS_KEY, msgspec.json.encode(list(dict.fromkeys(numbers))))


def get_revocation_lists(db: Connection) -> dict[str, bytes]:
    """Return the PEM revocation list of each certificate authority, by its key in the table."""
    query = "SELECT key, CAST(value AS BLOB) FROM state WHERE key GLOB ?"
    return dict(db.execute(query, (f"{REVOCATION_KEY_PREFIX}*",)))


def merge_revocation_lists(db: Connection, lists: Mapping[str, bytes]) -> None:
    """Store each of `lists` that is longer than the stored one, as a list only grows."""
    for key, revocation_list in lists.items():
        if len(revocation_list) > len(get_value(db, key) or b""):
            put_value(db, key, revocation_list)
