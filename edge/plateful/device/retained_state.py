"""What a restore must not revert: revocations, rejections and the catalog file's version."""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from sqlite3 import Connection

import msgspec

from plateful.device.data_directory import DataDirectory
from plateful.domain.release_state import Releases, Slot
from plateful.errors import PlatefulError
from plateful.storage import manifests, state
from plateful.storage.database import Database


@dataclass
class RetainedState:
    """The records that a restore reads from the database that it replaces."""

    revocation_lists: dict[str, bytes] = field(default_factory=dict)
    rejected_digests: tuple[str, ...] = ()
    rejected_numbers: tuple[int, ...] = ()
    releases: Releases | None = None
    catalog_version: manifests.CatalogVersion = field(default_factory=manifests.CatalogVersion)

    def is_rejected(self, slot: Slot) -> bool:
        """Return whether the device rejected `slot`, and has not staged it again since."""
        if self.releases:
            is_in_slot = any(slot.sha256 == other.sha256 for other in self.releases.slots)
            return not is_in_slot and self.releases.is_rejected(slot)
        return Releases(
            slot, rejected_digests=self.rejected_digests, rejected_numbers=self.rejected_numbers
        ).is_rejected(slot)

    def merge_into(self, db: Connection, releases: Releases | None) -> None:
        """Add this state to the restored `db`, and replace its slots with those of `releases`."""
        state.merge_revocation_lists(db, self.revocation_lists)
        manifests.raise_catalog_version(db, self.catalog_version)
        digests, numbers = state.get_rejections(db)
        slot_digests = {slot.sha256 for slot in releases.slots} if releases else set()
        state.put_rejections(
            db,
            [digest for digest in (*digests, *self.rejected_digests) if digest not in slot_digests],
            [*numbers, *self.rejected_numbers],
        )
        if releases:
            state.put_releases(db, releases)
        else:  # The daemon then adopts --bundle or the default bundle.
            state.delete_releases(db)


def read_retained_state(data_directory: DataDirectory) -> RetainedState:
    """Return as much of the state of `data_directory` as is readable."""
    retained = RetainedState()
    if data_directory.has_database():
        with (
            suppress(PlatefulError, msgspec.DecodeError),
            closing(Database(data_directory.database_path)) as database,
            database.read_transaction() as db,
        ):
            retained.revocation_lists = state.get_revocation_lists(db)
            retained.rejected_digests, retained.rejected_numbers = state.get_rejections(db)
            retained.releases = state.get_releases(db)
            retained.catalog_version = manifests.get_catalog_version(db)
    return retained
