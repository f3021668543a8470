"""The daemon's lifecycle: lock the data directory and sockets, serve, then drain or restart."""

import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from plateful.bundles.signing import load_trusted_keys
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.device.updater import Updater
from plateful.domain.decisions import DecisionLogOptions
from plateful.server import monitoring, peers, resources, watchdog
from plateful.server.access import AccessPolicy, CertificateAccessPolicy, LoopbackAccessPolicy
from plateful.server.catalog import CatalogService
from plateful.server.decisions import DecisionService
from plateful.server.executors import Executors
from plateful.server.identity import DeviceIdentity
from plateful.server.kiosk import KioskService
from plateful.server.listeners import ListenerConfig, bind_address, get_group_id, lock_sockets
from plateful.server.name_embedder import NameEmbedder
from plateful.server.observers import Observers
from plateful.server.operator import OperatorService
from plateful.server.review import ReviewService
from plateful.server.revocations import RevocationStore
from plateful.server.technician import TechnicianService
from plateful.v1 import (
    catalog_pb2_grpc,
    decisions_pb2_grpc,
    kiosk_pb2_grpc,
    operator_pb2_grpc,
    review_pb2_grpc,
    technician_pb2_grpc,
)

log = logging.getLogger(__name__)

_SERVICE_NAMES = (
    "plateful.v1.Kiosk",
    "plateful.v1.Technician",
    "plateful.v1.Operator",
    "plateful.v1.ReviewService",
    "plateful.v1.DecisionService",
    "plateful.v1.CatalogService",
)
_DRAIN_TIMEOUT_SECONDS = 20
"""How long running calls may take after SIGTERM; below the systemd unit's TimeoutStopSec."""
_NOT_SERVING_SECONDS = 1
"""How long health checks report a failed engine before the daemon restarts; a heuristic."""
_MARK_FAILED_TIMEOUT_SECONDS = 5
"""How long a restart waits to record the failure of a release; a heuristic."""
_GIL_SWITCH_INTERVAL_SECONDS = 0.0003
"""A call acquires the GIL dozens of times. During Learn, each would wait the default of 5 ms."""


def run_daemon(
    options: DeviceOptions,
    listeners: ListenerConfig,
    device_name: str,
    log_options: DecisionLogOptions,
) -> None:
    """Serve on `listeners` until SIGTERM or SIGINT."""
    os.umask(0o077)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    load_trusted_keys(options.trust)  # Report a bad path now, not at the first update.
    identity = DeviceIdentity(listeners.identity) if listeners.identity else None
    with ExitStack() as stack:
        stack.enter_context(DataDirectory(options.data).acquire_lock())
        stack.enter_context(lock_sockets(listeners))
        updater = stack.enter_context(open_device(options))
        concurrency = updater.services.recognizer.snapshot.extractor.engine.concurrency
        observers = stack.enter_context(
            closing(Observers(updater.services, device_name, log_options))
        )
        executors = stack.enter_context(closing(Executors(concurrency)))
        asyncio.run(_serve(updater, executors, observers, listeners, identity))
        is_load_abandoned = updater.services.recognizer.snapshot.extractor.detector.abandon_load()
    log.info("stopped")
    if is_load_abandoned:
        os._exit(0)


async def _serve(
    updater: Updater,
    executors: Executors,
    observers: Observers,
    listeners: ListenerConfig,
    identity: DeviceIdentity | None,
) -> None:
    services = updater.services
    access = AccessPolicy()
    if identity:
        revocations = RevocationStore(updater.data_directory.path, services, identity.authority)
        access = CertificateAccessPolicy(identity, revocations)
    kiosk = KioskService(services, executors, observers)
    name_embedder = NameEmbedder(services.change_runner, executors, updater.options.weights)
    technician = TechnicianService(services, executors, observers.device_name, name_embedder)
    catalog = CatalogService(updater, executors, name_embedder)
    decisions = DecisionService(observers.log, services.recognizer, executors)
    operator = OperatorService(updater, access, executors, kiosk.latencies, observers)
    review = ReviewService(services, executors)
    health_service = health.aio.HealthServicer()
    for service in _SERVICE_NAMES:
        await health_service.set(service, health_pb2.HealthCheckResponse.SERVING)
    servers = []

    def create_server(access: AccessPolicy) -> grpc.aio.Server:
        server = resources.create_server(access)
        kiosk_pb2_grpc.add_KioskServicer_to_server(kiosk, server)
        technician_pb2_grpc.add_TechnicianServicer_to_server(technician, server)
        operator_pb2_grpc.add_OperatorServicer_to_server(operator, server)
        decisions_pb2_grpc.add_DecisionServiceServicer_to_server(decisions, server)
        review_pb2_grpc.add_ReviewServiceServicer_to_server(review, server)
        catalog_pb2_grpc.add_CatalogServiceServicer_to_server(catalog, server)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        service_names = (*_SERVICE_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(service_names, server)
        servers.append(server)
        return server

    main_server, targets = create_server(access), []
    group_id = get_group_id(listeners.group) if listeners.group else None
    for address in listeners.api:
        if address in listeners.plaintext_addresses:
            # gRPC reports only the remote end of a connection. With one server for each
            # listener the local end is known too, and the 4-tuple identifies one socket.
            loopback_access = LoopbackAccessPolicy(group_id)
            targets.append(bind_address(create_server(loopback_access), address, None, None))
            loopback_access.endpoints = peers.resolve_endpoints(targets[-1])
        else:
            targets.append(bind_address(main_server, address, identity, listeners.group))
    if listeners.plaintext_addresses and not peers.is_sock_diag_supported():
        access.warnings.append(
            "the kernel has no sock_diag (CONFIG_INET_DIAG), so every caller of a plaintext "
            "listener has only the role kiosk; use a Unix socket or --identity for other roles"
        )
    if path := listeners.kiosk_socket:
        # A separate server, because gRPC does not report which Unix socket received a call.
        kiosk_server = create_server(AccessPolicy(listeners.kiosk_role))
        targets.append(bind_address(kiosk_server, path, None, listeners.kiosk_group))
    if listeners.metrics:
        monitoring.start_metrics_server(listeners.metrics, operator.get_status, identity, access)
    watchdog_task = asyncio.create_task(watchdog.wait_for_engine_failure(services.recognizer))
    stop_requested = asyncio.Event()

    def request_stop() -> None:
        stop_requested.set()
        watchdog_task.cancel()

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, request_stop)
    for server in servers:
        await server.start()
    watchdog.notify_ready()
    status = operator.get_status()
    log.info(
        "serving %d classes with release %d on %s (%s) at %s",
        *(status.classes, status.release, status.backend, status.precision, " ".join(targets)),
    )
    await executors.change(services.warm_up)
    operator.resume_shadow()
    # Otherwise a full garbage collection, mostly of modules, occasionally pauses a call for 30 ms.
    gc.freeze()
    memory_task, failure = asyncio.create_task(resources.run_memory_monitors()), ""
    with suppress(asyncio.CancelledError):
        failure = await watchdog_task
    memory_task.cancel()
    await health_service.enter_graceful_shutdown()
    if failure:
        await _restart_process(updater, observers, failure, stop_requested)
    log.info("draining")
    watchdog.notify_stopping()
    await asyncio.gather(*(server.stop(_DRAIN_TIMEOUT_SECONDS) for server in servers))


async def _restart_process(
    updater: Updater, observers: Observers, failure: str, stop_requested: asyncio.Event
) -> None:
    """Re-execute the process, the only way to discard a hung thread or a corrupt CUDA context.

    For the data directory this is equivalent to a crash, which it is designed to survive.
    """
    log.error("%s; restarting", failure)
    watchdog.notify_restarting()
    await asyncio.sleep(_NOT_SERVING_SECONDS)
    with suppress(asyncio.TimeoutError):  # The hung thread may hold the write lock.
        await asyncio.wait_for(
            asyncio.to_thread(updater.mark_release_failed), _MARK_FAILED_TIMEOUT_SECONDS
        )
    await observers.wait_for_log(_MARK_FAILED_TIMEOUT_SECONDS)
    if stop_requested.is_set():
        os._exit(0)  # A normal exit would join the hung thread.
    os.execv(sys.executable, sys.orig_argv)
