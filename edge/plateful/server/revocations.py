"""Stores a device's certificate revocation list (CRL), so that no restore shortens it.

The list is stored twice: in the database, which backups carry, and in a file of the data directory,
which a restore does not modify. At start-up the union of both is enforced, and each copy is updated
from the other.
"""

import hashlib
import logging
import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from plateful.domain import names
from plateful.errors import BadKey, DamagedData
from plateful.rpc.certificates import get_key_id, parse_revoked_serials
from plateful.services.changes.system import RevokeCertificates
from plateful.services.container import Services
from plateful.storage import state
from plateful.system.files import write_file_atomically

log = logging.getLogger(__name__)

_PEM_BLOCK = re.compile(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", re.DOTALL)


class RevocationStore:
    """The revoked serial numbers of one `authority`."""

    def __init__(self, data_directory: Path, services: Services, authority: bytes) -> None:
        self._services, self._authority = services, authority
        self._path = data_directory / f"revoked-{get_key_id(authority)}.crl"
        self._state_key = state.REVOCATION_KEY_PREFIX + hashlib.sha256(authority).hexdigest()
        self.serials: frozenset[int] = frozenset()
        self.warning = ""
        self._load()

    def update(self, crl: bytes) -> None:
        """Store and enforce `crl`. Lists only grow, so one that adds nothing is ignored."""
        serials = parse_revoked_serials(crl, self._authority)
        with self._services.database.write_lock:
            if added_serials := serials - self.serials:
                if self.serials - serials:
                    raise BadKey("the list lacks a certificate that is revoked on this device")

                def store_list(db: sqlite3.Connection) -> None:
                    state.put_value(db, self._state_key, crl)
                    self._write_file([crl])

                summary = f"revoked {names.format_count(len(added_serials), 'certificate')}"
                self._services.change_runner.apply_change(RevokeCertificates(summary, store_list))
                self.serials, self.warning = serials, ""
            elif self.warning and serials == self.serials:
                self._write_file([crl])
                self.warning = ""

    def _load(self) -> None:
        database = self._services.database
        with database.read_transaction() as db:
            current_row = state.get_value(db, self._state_key)
            in_database = self._verify(_select_lists(db))
        in_file, is_file_corrupt = self._read_file()
        lists = in_database | in_file | ({} if in_file else self._read_replaced_databases())
        if not lists:
            if is_file_corrupt or current_row:
                raise DamagedData(
                    "the revocation list is corrupt, so revoked certificates would be accepted; "
                    f"copy the authority's revoked.crl to {self._path}"
                )
            return
        self.serials = frozenset().union(*lists)
        # Several lists remain only if they diverge, as those of two copies of an authority can.
        maximal_sets = [serials for serials in lists if not any(serials < other for other in lists)]
        if is_file_corrupt:
            self.warning = (
                f"{self._path} is corrupt, so a recent revocation may be missing; send the list "
                "again with `plateful certs send`"
            )
            log.warning("%s", self.warning)
        elif set(maximal_sets) != set(in_file):
            with database.suppress_write_errors():
                self._write_file(lists[serials] for serials in maximal_sets)
        if (largest_serials := max(maximal_sets, key=len)) not in in_database:
            with database.suppress_write_errors(), database.write_transaction() as db:
                state.put_value(db, self._state_key, lists[largest_serials])

    def _verify(self, crls: Iterable[bytes]) -> dict[frozenset[int], bytes]:
        """Return those of `crls` that the authority signed, keyed by their serial numbers."""
        verified = {}
        for crl in crls:
            with suppress(BadKey):
                verified[parse_revoked_serials(crl, self._authority)] = crl
        return verified

    def _read_file(self) -> tuple[dict[frozenset[int], bytes], bool]:
        """Return the file's verified lists, and whether it is corrupt or unreadable."""
        try:
            blocks = _PEM_BLOCK.findall(self._path.read_bytes())
        except OSError as error:
            return {}, not isinstance(error, FileNotFoundError)
        verified = self._verify(blocks)
        return verified, not blocks or len(verified) < len(blocks)

    def _write_file(self, crls: Iterable[bytes]) -> None:
        with write_file_atomically(self._path, 0o600) as file:
            file.writelines(_PEM_BLOCK.findall(crl)[0] + b"\n" for crl in crls)

    def _read_replaced_databases(self) -> dict[frozenset[int], bytes]:
        """Return the lists in the databases that restores moved aside before the file existed."""
        crls: list[bytes] = []
        for path in self._path.parent.glob("replaced-*/lessons.sqlite"):
            uri = f"{path.absolute().as_uri()}?immutable=1"
            with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as db:
                crls += _select_lists(db)
        return self._verify(crls)


def _select_lists(db: sqlite3.Connection) -> list[bytes]:
    """Return every stored list: a row's key changes when the authority's certificate is renewed."""
    return list(state.get_revocation_lists(db).values())
