"""Builds the device's `Status` message."""

import shutil
import statistics
from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from plateful import __version__, limits
from plateful.device.updater import Updater
from plateful.server.access import AccessPolicy
from plateful.services.name_report import get_name_warning
from plateful.storage import disk_usage, spool
from plateful.v1 import operator_pb2 as pb

RESERVED_DISK_BYTES = 16 * limits.MIB
"""Disk space that an update leaves for samples; below it, the status warns. A heuristic."""


def get_free_disk_bytes(updater: Updater) -> int:
    """Return the free space of the file system that holds the data directory."""
    return shutil.disk_usage(updater.data_directory.path).free


def build_status(
    updater: Updater, access: AccessPolicy, latencies: Sequence[float], start_time: int
) -> pb.Status:
    """Return the current status. `latencies` are in seconds, and `start_time` is Unix time."""
    services, releases = updater.services, updater.releases
    snapshot, free_bytes = services.recognizer.snapshot, get_free_disk_bytes(updater)
    extractor = snapshot.extractor
    disk_warning = "the disk is nearly full" if free_bytes < RESERVED_DISK_BYTES else ""
    warnings = [
        *extractor.warnings,
        *extractor.detector.warnings,
        get_name_warning(snapshot),
        releases.rollback_cause,
        services.database.write_error or disk_warning,
    ]
    warnings += services.database.get_warnings() + access.get_warnings()
    warnings += services.review_queue.get_warnings()
    review_size = services.review_queue.get_size()
    sizes = disk_usage.measure_data_directory(updater.data_directory.path)
    sizes["spool"] = spool.get_spooled_bytes()
    return pb.Status(
        version=__version__,
        release=extractor.bundle.manifest.release,
        model=extractor.bundle.manifest.model,
        backend=extractor.engine.backend,
        precision=extractor.engine.precision,
        device=extractor.engine.device,
        detector_state=extractor.detector.state.value,
        detector_engine=extractor.detector.engine_description,
        warnings=filter(None, warnings),
        learner=snapshot.settings.variant,
        features=extractor.embedding_size,
        classes=len(snapshot.classes),
        samples=sum(class_record.sample_count for class_record in snapshot.classes),
        balls=snapshot.classifier.ball_count if snapshot.classifier else 0,
        revision=snapshot.revision,
        refit_pending=snapshot.is_refit_pending,
        currency=snapshot.currency,
        default_menu=snapshot.default_menu,
        storage_bytes=services.database.used_bytes,
        storage_budget_bytes=services.storage_budget,
        review_queue_entries=review_size.pending_count,
        review_queue_bytes=review_size.byte_count,
        data_directory_bytes=sizes.total(),
        database_bytes=sizes["database"],
        wal_bytes=sizes["wal"],
        bundle_bytes=sizes["bundle"],
        engine_bytes=sizes["engine"],
        replaced_bytes=sizes["replaced"],
        spool_bytes=sizes["spool"],
        other_bytes=sizes["other"],
        extracted_at_start=services.extracted_at_start,
        on_trial=releases.on_trial,
        staged_release=releases.staged.release if releases.staged else None,
        previous_release=releases.previous.release if releases.previous else None,
        free_disk_bytes=free_bytes,
        classify_milliseconds=1000 * statistics.median(latencies) if latencies else None,
        revoked_certificates=len(access.revoked_serials),
        started=Timestamp(seconds=start_time),
    )
