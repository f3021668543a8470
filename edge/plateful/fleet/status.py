"""Assesses each device of a fleet from its `Status`, and compares the devices' catalogs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from plateful import limits
from plateful.client import Client
from plateful.fleet.runner import DeviceResult
from plateful.fleet.sources import open_device_source
from plateful.v1.operator_pb2 import Status

DEFAULT_MAX_FLAGGED_SHARE = 0.5
_MIN_BILL_COUNT = 20
_MIN_FREE_DISK_BYTES = 512 * limits.MIB
_MAX_STORAGE_SHARE = 0.9
"""Heuristics, which deploy/monitoring/alerts.yml also uses."""

CatalogState = Literal["matches", "modified", "differs", "unsynced", "unknown"]


class Severity(IntEnum):
    """The exit statuses of a Nagios plugin."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


@dataclass(frozen=True)
class DeviceReport:
    """A device's status or error, its catalog's state, and everything that needs an operator."""

    result: DeviceResult[Status]
    catalog: CatalogState
    warnings: list[str]

    @property
    def severity(self) -> Severity:
        """CRITICAL if the device returned no status, and WARNING if it has a warning."""
        if self.result.error:
            return Severity.CRITICAL
        return Severity.WARNING if self.warnings else Severity.OK

    @property
    def state(self) -> str:
        """One of ok, warning, unreachable and failed."""
        if self.result.error:
            return "unreachable" if self.result.is_unreachable else "failed"
        return self.severity.name.lower()


@dataclass(frozen=True)
class CatalogReference:
    """The catalog that devices should have. An empty `digest` matches no device."""

    digest: str
    description: str


def find_majority_catalog(results: Sequence[DeviceResult[Status]]) -> CatalogReference | None:
    """Return the catalog of over half of the synced devices, or None if no device is synced."""
    counts = Counter(result.value.catalog_digest for result in results if result.value)
    del counts[""]
    if not counts:
        return None
    digest, count = counts.most_common(1)[0]
    return CatalogReference(digest if 2 * count > counts.total() else "", "the majority's")


def fetch_catalog_digest(client: Client) -> str:
    """Return the digest of the catalog that the device would offer as a source."""
    with open_device_source(client) as source:
        return source.digest


def assess_device(
    result: DeviceResult[Status],
    reference: CatalogReference | None,
    is_source: bool = False,
    max_flagged_share: float = DEFAULT_MAX_FLAGGED_SHARE,
) -> DeviceReport:
    """Return the report on `result`. `is_source` says that `reference` is the device's catalog."""
    if not (status := result.value):
        return DeviceReport(result, "unknown", [str(result.error)])
    catalog, catalog_warning = _assess_catalog(status, reference)
    if is_source:
        catalog, catalog_warning = "matches", ""
    warnings = [*status.warnings, catalog_warning]
    if status.recent_bills >= _MIN_BILL_COUNT and status.flagged_share > max_flagged_share:
        warnings.append(f"{status.flagged_share:.0%} of {status.recent_bills} bills were flagged")
    if status.free_disk_bytes < _MIN_FREE_DISK_BYTES:
        warnings.append(f"only {status.free_disk_bytes // limits.MIB} MiB of the disk is free")
    if status.storage_bytes > _MAX_STORAGE_SHARE * status.storage_budget_bytes:
        warnings.append(f"over {_MAX_STORAGE_SHARE:.0%} of the storage budget is used")
    return DeviceReport(result, catalog, list(filter(None, warnings)))


def _assess_catalog(status: Status, reference: CatalogReference | None) -> tuple[CatalogState, str]:
    """Return the state of a device's catalog, and its warning or ""."""
    if not (digest := status.catalog_digest):
        return (
            "unsynced",
            f"it is not synced to {reference.description} catalog" if reference else "",
        )
    if reference and not reference.digest:
        return "differs", f"its catalog is {digest[:12]}, and no catalog has a majority"
    if reference and digest != reference.digest:
        expected = f"{reference.description} is {reference.digest[:12]}"
        return "differs", f"its catalog is {digest[:12]}, and {expected}"
    if status.catalog_modified:
        return "modified", "its catalog was edited after the last sync"
    return "matches" if reference else "unknown", ""
