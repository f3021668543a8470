"""Starts a device from its data directory, on the active release or else on the previous one."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from plateful.bundles.bundle import read_bundle
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.updater import BUNDLE_ERRORS, Updater
from plateful.domain.release_state import BundleDecision, Releases, Slot
from plateful.errors import BadBundle, NoWeights
from plateful.services.container import Services
from plateful.storage import state
from plateful.storage.database import Database
from plateful.system.files import (
    compute_file_sha256,
    create_temporary_path,
    replace_file_durably,
    translate_write_errors,
)

log = logging.getLogger(__name__)

_SKIP_REASONS = {
    BundleDecision.SKIP_STAGED: "it is staged; use `plateful update activate`",
    BundleDecision.SKIP_REJECTED: (
        "it was rolled back, discarded or rejected; to serve it, use `plateful update install`"
    ),
    BundleDecision.SKIP_OLDER: "the device has a later release",
    BundleDecision.SKIP_DURING_UPDATE: (
        "another release is staged or on trial; commit that or roll it back first"
    ),
}


@contextmanager
def open_device(options: DeviceOptions) -> Iterator[Updater]:
    """Yield the started device. The caller must hold the data directory's lock."""
    data_directory = DataDirectory(options.data)
    # Idle BLAS threads busy-wait, which takes cores from the engine.
    with threadpool_limits(1, "blas"), closing(data_directory.open_database()) as database:
        data_directory.delete_temporary_files()
        with closing(_start_device(options, database)) as updater:
            updater.services.recognizer.snapshot.extractor.detector.start()
            with database.suppress_write_errors():
                updater.delete_unreferenced_data()
                updater.learn_bundled_samples()
            yield updater


def _start_device(options: DeviceOptions, database: Database) -> Updater:
    with database.read_transaction() as db:
        releases = state.get_releases(db)
    if releases is None:
        return _adopt_bundle(options, database, None)
    if options.model:
        log.info("--model is not used: %s has a bundle; see `plateful bundle --help`", options.data)
    decision = options.bundle and _evaluate_bundle_option(options, options.bundle, releases)
    if decision is BundleDecision.ADOPT:
        return _adopt_bundle(options, database, releases)
    try:
        return _resume_releases(options, database, releases)
    except BadBundle as error:
        if decision is not BundleDecision.SKIP_DURING_UPDATE:
            raise BadBundle(
                f"{error}. Start with --bundle FILE; the samples are preserved"
            ) from None
        log.error("no stored release starts, so --bundle replaces the active one: %s", error)
    return _adopt_bundle(options, database, releases)


def _evaluate_bundle_option(
    options: DeviceOptions, path: Path, releases: Releases
) -> BundleDecision:
    """Return the decision on `--bundle`. The active bundle's file repairs a corrupt stored copy."""
    digest, release = compute_file_sha256(path), releases.active.release
    if digest != releases.active.sha256 and digest not in releases.rejected_digests:
        release = read_bundle(path).manifest.release  # A rejected file may not be parseable.
    decision = releases.decide_bundle(Slot(digest, release))
    if decision is BundleDecision.ALREADY_ACTIVE:
        stored_path = DataDirectory(options.data).get_bundle_path(releases.active)
        with suppress(OSError):
            if compute_file_sha256(stored_path) == digest:
                return decision
        log.warning("%s is missing or corrupt; restoring it from --bundle", stored_path)
        _store_bundle(options)
    elif reason := _SKIP_REASONS.get(decision):
        log.warning(
            "--bundle is not used: %s (file %s, active release %d)",
            *(reason, path, releases.active.release),
        )
    return decision


def _store_bundle(options: DeviceOptions) -> Slot:
    """Copy `--bundle`, or else write the default bundle, into the data directory."""
    data_directory = DataDirectory(options.data)
    with (
        translate_write_errors(data_directory.path),
        create_temporary_path(data_directory.bundle_directory) as temporary_path,
    ):
        if options.bundle:
            bundle = read_bundle(options.bundle)
            shutil.copyfile(options.bundle, temporary_path)
        else:
            from plateful.inference.default_bundle import create_default_bundle

            log.info("first start: creating the default bundle")
            bundle = create_default_bundle(temporary_path, options.weights, options.model)
        slot = Slot(compute_file_sha256(temporary_path), bundle.manifest.release)
        replace_file_durably(temporary_path, data_directory.get_bundle_path(slot))
    return slot


def _start_active_release(
    options: DeviceOptions, database: Database, releases: Releases
) -> Updater:
    """Return a device that serves `releases.active`, without storing `releases`."""
    with ExitStack() as stack:
        extractor = options.open_extractor(releases.active)
        stack.callback(extractor.engine.close)
        services = Services(
            database, extractor, options.storage_budget, options.review_queue, options.review_days
        )
        stack.pop_all()
    return Updater(options, services, releases)


def _adopt_bundle(options: DeviceOptions, database: Database, releases: Releases | None) -> Updater:
    """Start on `--bundle` or the default bundle, and store it as active once it has started."""
    slot = _store_bundle(options)
    if not (releases or options.weights or DataDirectory(options.data).load_bundle(slot).detector):
        # A new device is ready only once it can bill. An upgraded one downloads while it serves.
        with suppress(NoWeights):  # The loader tries again, and reports the failure.
            options.default_detector.fetch_weights()
    new_releases = releases.adopt(slot) if releases else _create_initial_releases(database, slot)
    updater = _start_active_release(options, database, new_releases)
    updater.store_releases(new_releases)
    return updater


def _create_initial_releases(database: Database, slot: Slot) -> Releases:
    """Return the releases of a data directory that is new, or was restored without a bundle."""
    with database.read_transaction() as db:
        digests, numbers = state.get_rejections(db)
    releases = Releases(slot, rejected_digests=digests, rejected_numbers=numbers)
    if releases.is_rejected(slot):
        raise BadBundle(
            f"release {slot.release} was rolled back or rejected on this device, which has no "
            "other bundle; start with another --bundle FILE"
        )
    return releases


def _resume_releases(options: DeviceOptions, database: Database, releases: Releases) -> Updater:
    """Start on the active release, or fall back to the previous one."""

    def store_start_count(updated_releases: Releases) -> None:
        if releases.previous:  # The count only decides whether to fall back.
            with database.suppress_write_errors(), database.write_transaction() as db:
                state.put_releases(db, updated_releases)

    if releases.should_fall_back():
        try:
            return _start_previous_release(options, database, releases, "it crashed or hung")
        except BUNDLE_ERRORS as error:
            log.error("the previous release does not start: %s", error)
    store_start_count(releases.begin_start())
    try:
        updater = _start_active_release(options, database, releases)
        with database.suppress_write_errors():
            updater.store_releases(releases.finish_start())
        return updater
    except BUNDLE_ERRORS as error:
        if releases.previous is None:
            raise
        cause = str(error) or "out of memory"
    except (SystemExit, KeyboardInterrupt):
        store_start_count(releases)
        raise
    log.error("release %d does not start: %s", releases.active.release, cause)
    return _start_previous_release(options, database, releases, cause)


def _start_previous_release(
    options: DeviceOptions, database: Database, releases: Releases, cause: str
) -> Updater:
    new_releases = releases.fall_back(cause)
    updater = _start_active_release(options, database, new_releases)
    with database.suppress_write_errors():
        updater.apply_change(new_releases, new_releases.rollback_cause)
    return updater
