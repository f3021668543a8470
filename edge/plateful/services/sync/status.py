"""Which catalog a device was synced to, and whether it still matches that."""

from dataclasses import dataclass

from plateful.domain.catalog_manifest import IndexedManifest
from plateful.errors import PlatefulError
from plateful.services.container import Services
from plateful.storage import history, manifests
from plateful.storage.transaction import CATALOG_CHANGE, CATALOG_DIGEST, Transaction


@dataclass(frozen=True)
class CatalogStatus:
    """The fields of the API's `Status` that describe the synced catalog."""

    catalog_digest: str = ""
    catalog_modified: bool = False
    catalog_change_id: int = 0
    catalog_version: int = 0


class CatalogStatusCache:
    """Computes the status once for each revision. Thread-safe."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._entry = -1, CatalogStatus()

    def get_status(self) -> CatalogStatus:
        """Return the current status or, if the database is unreadable, the last known one."""
        revision, status = self._entry
        try:
            with self._services.database.read_transaction() as db:
                version = manifests.get_catalog_version(db).number
                if (revision, status.catalog_version) == (history.get_revision(db), version):
                    return status
                transaction, is_modified = Transaction(db), False
                if digest := transaction.get_value(*CATALOG_DIGEST) or "":
                    manifest = manifests.CatalogReader(db).build_synced_manifest()
                    is_modified = IndexedManifest(manifest).digest != digest
                change_id = transaction.get_value(*CATALOG_CHANGE) or 0
                status = CatalogStatus(digest, is_modified, change_id, version)
                self._entry = history.get_revision(db), status
        except PlatefulError:  # The status must stay available; its warnings report the fault.
            pass
        return status
