"""The checks of `plateful doctor`: versions, GPU, disk, data, keys, engines, daemon, identity."""

import os
import platform
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Literal

import msgspec
from cryptography import x509

from plateful import __version__, limits
from plateful.bundles import signing
from plateful.bundles.bundle import Bundle, read_bundle
from plateful.client import Client
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.engines import tensorrt
from plateful.engines.tensorrt.gpu import open_gpu
from plateful.errors import PlatefulError, Unavailable
from plateful.inference.detector_network import open_network
from plateful.inference.extractor import open_extractor
from plateful.rpc.certificates import Identity, describe_expiry
from plateful.storage import maintenance, state

_MIN_SQLITE_VERSION = (3, 35)
"""The first version with the RETURNING clause."""
_MIN_FREE_DISK_BYTES = 1000 * limits.MIB
"""A heuristic for the bundle and the engines of an update to the accurate model."""
_TIMING_RUN_COUNT = 20
"""A heuristic: enough that the median excludes warm-up runs."""
_STATUS_TIMEOUT_SECONDS = 5

Level = Literal["ok", "warn", "fail"]


class Finding(msgspec.Struct, frozen=True):
    """The result of one check. Its encoded field names are the keys of `--json`."""

    check: str
    level: Level
    description: str = msgspec.field(name="found")
    remedy: str = msgspec.field(default="", name="mend")


CheckResult = tuple[Level, str, str]
"""The level, the description and the remedy."""


def run_checks(
    options: DeviceOptions, server: str | None, identity: Path | None = None
) -> Iterator[Finding]:
    """Yield the finding of each check. A check that raises an expected error fails."""
    data_directory = DataDirectory(options.data)
    checks: dict[str, Callable[[], CheckResult]] = {
        "versions": _check_versions,
        "gpu": lambda: _check_gpu(options),
        "disk": lambda: _check_disk(data_directory.path),
        "data": lambda: _check_data(data_directory),
        "keys": lambda: _check_keys(options),
        "engine": lambda: _check_engine(options, data_directory),
        "detector": lambda: _check_detector(options, data_directory),
        "daemon": lambda: _check_daemon(server),
    }
    if identity:
        checks["identity"] = lambda: _check_identity(identity)
    for name, check in checks.items():
        try:
            yield Finding(name, *check())
        except PlatefulError as error:  # Its message includes the remedy.
            yield Finding(name, "fail", str(error))
        except OSError as error:
            yield Finding(name, "fail", str(error), "Run this as the daemon's user.")


def _check_versions() -> CheckResult:
    packages = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("numpy", "grpcio", "openvino")
    )
    description = (
        f"Plateful {__version__}, Python {platform.python_version()} on {platform.machine()}, "
        f"SQLite {sqlite3.sqlite_version}, {packages}"
    )
    if (release_path := Path("/etc/nv_tegra_release")).exists():
        description += (
            f", Jetson Linux {release_path.read_text().partition(', GCID')[0].lstrip('# ')}"
        )
    if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
        return "fail", description, "Install SQLite 3.35 or later, as JetPack 6 has."
    return "ok", description, ""


def _check_gpu(options: DeviceOptions) -> CheckResult:
    if options.backend == "cpu" or not tensorrt.is_gpu_present():
        return "ok", "no GPU is used; inference runs on the CPU", ""
    with ExitStack() as stack:
        gpu = open_gpu(stack)
        return "ok", f"{gpu.name}, TensorRT {gpu.trt.__version__}", ""


def _check_disk(path: Path) -> CheckResult:
    existing_path = next(
        ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists()
    )
    free_bytes = shutil.disk_usage(existing_path).free
    description = f"{free_bytes // limits.MIB} MiB free at {existing_path}"
    if not os.access(existing_path, os.W_OK):
        remedy = "Run this as the daemon's user. If you do, check `dmesg` for a read-only remount."
        return "fail", f"{existing_path} cannot be written", remedy
    if free_bytes < _MIN_FREE_DISK_BYTES:
        return "warn", description, "Free disk space for an update's bundle and engine."
    return "ok", description, ""


def _check_data(data_directory: DataDirectory) -> CheckResult:
    if not (data_directory.database_path.exists() or data_directory.bundle_directory.exists()):
        return (
            "warn",
            f"{data_directory.path} has no device data",
            "Pass the data directory with --data.",
        )
    with closing(data_directory.open_database()) as database:
        with database.read_transaction() as db:
            if (check_output := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise database.create_corruption_error(check_output)
        image_count = sum(maintenance.scan_images(database))
        if warnings := database.verifier.get_warnings():
            return "fail", "the database has corrupt images", " ".join(warnings)
    return "ok", f"the database and its {image_count} images are intact", ""


def _check_keys(options: DeviceOptions) -> CheckResult:
    if keys := signing.load_trusted_keys(options.trust):
        return "ok", f"{len(keys)} trusted for updates", ""
    return (
        "warn",
        "no key is trusted, so every update is rejected",
        "Pass --trust KEY.pub to both `plateful serve` and `plateful doctor`.",
    )


def _check_identity(path: Path) -> CheckResult:
    identity = Identity.read(path, device=True)
    valid_from = x509.load_pem_x509_certificate(identity.certificate).not_valid_before_utc
    expiry, now = identity.principal.expiry, datetime.now(timezone.utc)
    description = (
        f"valid from {valid_from:%Y-%m-%d} to {expiry:%Y-%m-%d}, and today is {now:%Y-%m-%d}"
    )
    if now < valid_from:
        return (
            "fail",
            description,
            "Set the clock: a Jetson with no RTC battery resets it on power loss.",
        )
    if warning := describe_expiry(identity.principal):
        return ("fail" if now > expiry else "warn"), description, warning
    return "ok", description, ""


def _load_bundle(options: DeviceOptions, data_directory: DataDirectory) -> Bundle | None:
    if data_directory.database_path.exists():
        with closing(data_directory.open_database()) as database, database.read_transaction() as db:
            if releases := state.get_releases(db):
                return data_directory.load_bundle(releases.active)
    return read_bundle(options.bundle) if options.bundle else None


@contextmanager
def _open_cache_directory(data_directory: DataDirectory) -> Iterator[Path]:
    """Yield the engine cache if this user owns it: the daemon cannot read another user's plan."""
    is_owner = data_directory.path.exists() and data_directory.path.stat().st_uid == os.getuid()
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield data_directory.engine_directory if is_owner else Path(temporary_directory)


def _check_engine(options: DeviceOptions, data_directory: DataDirectory) -> CheckResult:
    if not (bundle := _load_bundle(options, data_directory)):
        return "warn", "there is no bundle to check", "Start the daemon once, or pass --bundle."
    with _open_cache_directory(data_directory) as cache_directory:
        extractor = open_extractor(bundle, cache_directory, options.backend, options.precision)
    durations_ms, batches = [], [encoder.reference_pixels[:1] for encoder in bundle.encoders]
    with closing(extractor.engine) as engine:
        for _ in range(_TIMING_RUN_COUNT):
            start_time = time.perf_counter()
            extractor.compute_features(batches)
            durations_ms.append(1000 * (time.perf_counter() - start_time))
    description = (
        f"{bundle.manifest.model} matches its reference on {engine.backend} ({engine.precision}), "
        f"at {statistics.median(durations_ms):.1f} ms per image"
    )
    return _grade_engine(options, engine.backend, description, extractor.warnings)


def _check_detector(options: DeviceOptions, data_directory: DataDirectory) -> CheckResult:
    bundle = _load_bundle(options, data_directory)
    model = (bundle and bundle.detector) or options.default_detector.read_stored_model()
    if not model:
        remedy = (
            "Start the daemon with network access, or with --weights DIRECTORY from "
            "`plateful weights download`."
        )
        return "warn", "there is no detector yet, so trays and shelves cannot be billed", remedy
    if bundle:
        model = bundle.share_engine_cache(model)
    with _open_cache_directory(data_directory) as cache_directory:
        network = open_network(model, cache_directory, options.backend, options.precision)
    with closing(network.engine) as engine:
        start_time = time.perf_counter()  # The reference check was the warm-up run.
        network.run_engine(model.reference_pixels)
        duration_ms = 1000 * (time.perf_counter() - start_time)
    description = (
        f"{model.name} matches its reference on {engine.backend} ({engine.precision}), "
        f"at {duration_ms:.0f} ms per image"
    )
    return _grade_engine(options, engine.backend, description, network.warnings)


def _grade_engine(
    options: DeviceOptions, backend: str, description: str, warnings: Sequence[str]
) -> CheckResult:
    has_gpu = options.backend != "cpu" and tensorrt.is_gpu_present()
    if has_gpu and backend != "tensorrt":
        return "fail", description, " ".join(warnings)
    return ("warn" if warnings else "ok"), description, " ".join(warnings)


def _check_daemon(server: str | None) -> CheckResult:
    try:
        with Client(server, _STATUS_TIMEOUT_SECONDS) as client:
            status = client.status()
    except Unavailable as error:
        return "warn", str(error), "Under systemd, see `journalctl -u plateful`."
    description = (
        f"serves release {status.release} and {status.classes} classes on {status.backend}"
    )
    return ("warn" if status.warnings else "ok"), description, "; ".join(status.warnings)
