"""The Operator service."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, aclosing
from functools import partial

from plateful import limits
from plateful.device import backups
from plateful.device.stage_jobs import STAGE_PREEMPTED_MESSAGE, StageJob, StageProgress
from plateful.device.updater import Updater
from plateful.errors import BadRequest, EngineFailed, NoSuchRelease, WrongState
from plateful.recognition.bill import Bill
from plateful.recognition.recognizer import Recognizer
from plateful.server import gate_messages, messages
from plateful.server.access import AccessPolicy
from plateful.server.executors import Executors
from plateful.server.observers import Observers
from plateful.server.shadow_requests import predict_request
from plateful.server.status import build_status
from plateful.server.uploads import receive_file
from plateful.services.gate.snapshots import StagedModel
from plateful.services.sync.status import CatalogStatusCache
from plateful.system.files import create_temporary_path
from plateful.v1 import operator_pb2 as pb
from plateful.v1.operator_pb2_grpc import OperatorServicer


class OperatorService(OperatorServicer):
    """The handlers of the methods in operator.proto, which documents them."""

    def __init__(
        self,
        updater: Updater,
        access: AccessPolicy,
        executors: Executors,
        latencies: Sequence[float],
        observers: Observers,
    ) -> None:
        self._updater, self._access, self._executors = updater, access, executors
        self._latencies, self._start_time = latencies, int(time.time())
        self._observers, self._catalog_status = observers, CatalogStatusCache(updater.services)
        self._update_lock, self._rollback_lock = asyncio.Lock(), asyncio.Lock()
        self._resume_tasks: set[asyncio.Task[None]] = set()

    def resume_shadow(self) -> None:
        """Load the staged release in the background, if there is one and it is not loaded."""

        async def load_release() -> None:
            async with self._update_lock:
                await self._executors.update(self._updater.resume_shadow)

        if self._updater.releases.staged and not self._updater.gate.model:
            self._resume_tasks.add(task := asyncio.create_task(load_release()))
            task.add_done_callback(self._resume_tasks.discard)

    def get_status(self) -> pb.Status:
        """Return the device's current status."""
        status = build_status(self._updater, self._access, list(self._latencies), self._start_time)
        self._observers.complete_status(status)
        status.MergeFrom(pb.Status(**vars(self._catalog_status.get_status())))
        gate_messages.add_gate_status(self._updater, status)
        return status

    async def GetStatus(self, request: pb.GetStatusRequest, context: object) -> pb.Status:
        await self._observers.wait_for_log()
        await asyncio.to_thread(self._catalog_status.get_status)  # It may read every sample's row.
        return self.get_status()

    async def Stage(
        self, request_iterator: AsyncIterator[pb.StageRequest], context: object
    ) -> AsyncIterator[pb.StageProgress]:
        loop, preempted = asyncio.get_running_loop(), asyncio.Event()
        job = StageJob(lambda: loop.call_soon_threadsafe(preempted.set))
        with self._updater.stage_jobs.register_job(job), ExitStack() as stack:
            stack.callback(self.resume_shadow)  # A failed stage has unloaded the staged release.
            async with aclosing(self._run_stage_job(job, request_iterator)) as steps:
                while progress := await _get_next_step(steps, preempted):
                    yield gate_messages.build_stage_progress(self._updater, progress)

    async def _run_stage_job(
        self, job: StageJob, requests: AsyncIterator[pb.StageRequest]
    ) -> AsyncGenerator[StageProgress, None]:
        updater = self._updater
        await self._executors.read(updater.load_trusted_keys)
        with create_temporary_path(updater.data_directory.bundle_directory) as upload_path:
            header = await receive_file(
                updater, self._executors, requests, upload_path, pb.StageRequest
            )
            if not 0 <= header.shadow_share <= 1:
                raise BadRequest(f"expected 0 <= shadow_share <= 1, got {header.shadow_share}")
            job.shadow_share = header.shadow_share if header.HasField("shadow_share") else None
            steps = self._executors.update.run_generator(
                updater.stage(upload_path, header.force, job)
            )
            async with self._update_lock, aclosing(steps):
                async for progress in steps:
                    yield progress

    async def RunGate(self, request: pb.RunGateRequest, context: object) -> pb.RunGateResponse:
        updater = self._updater
        steps = self._executors.update.run_generator(updater.run_gate())
        async with self._update_lock, aclosing(steps):
            async for _ in steps:  # Each step is a point of cancellation.
                pass
        if not (result := updater.gate.get_result(updater.releases.staged)):
            raise NoSuchRelease("no release has been compared; see `plateful update stage`")
        return pb.RunGateResponse(gate=gate_messages.build_gate_report(updater, result))

    async def ClassifyStaged(
        self, request: pb.ClassifyStagedRequest, context: object
    ) -> pb.ClassifyStagedResponse:
        messages.check_view_count(request.request, request.detect_items)
        if not (model := self._updater.gate.model):
            self._updater.releases.get_staged()
            async with self._update_lock:
                model = await self._executors.update(self._updater.load_staged_model)
        try:
            return await self._executors.prepare(self._classify_staged, model, request)
        except EngineFailed:
            if self._updater.gate.model is model:
                raise
            raise NoSuchRelease("the release was activated, replaced or discarded") from None

    def _classify_staged(
        self, model: StagedModel, request: pb.ClassifyStagedRequest
    ) -> pb.ClassifyStagedResponse:
        active = self._updater.services.recognizer.snapshot
        recognizer = Recognizer(model.get_snapshot(active, request.detect_items))
        result = predict_request(request.request, request.detect_items, recognizer)
        if isinstance(result, Bill):
            return pb.ClassifyStagedResponse(bill=messages.build_items_response(result))
        return pb.ClassifyStagedResponse(prediction=messages.build_classify_response(result))

    async def _apply_transition(self, transition: Callable[[int], None], release: int) -> pb.Status:
        async with self._update_lock:
            await self._executors.update(transition, release)
        return self.get_status()

    async def Activate(self, request: pb.ReleaseRequest, context: object) -> pb.Status:
        activate = partial(self._updater.activate, force=request.force)
        return await self._apply_transition(activate, request.release)

    async def Commit(self, request: pb.ReleaseRequest, context: object) -> pb.Status:
        return await self._apply_transition(self._updater.commit, request.release)

    async def RollBack(self, request: pb.ReleaseRequest, context: object) -> pb.Status:
        # Not on the update executor, whose only thread may be building a staged release's engine.
        async with self._rollback_lock:
            await asyncio.to_thread(self._updater.roll_back, request.release)
        return self.get_status()

    async def BackUp(self, request: pb.BackUpRequest, context: object) -> AsyncIterator[pb.Chunk]:
        source = backups.stream_backup(
            self._updater.data_directory, self._updater.services.database
        )
        async with aclosing(self._executors.export.run_generator(source)) as blocks:
            async for block in blocks:
                for start in range(0, len(block), limits.CHUNK_BYTES):
                    yield pb.Chunk(data=block[start : start + limits.CHUNK_BYTES])

    async def Revoke(self, request: pb.RevokeRequest, context: object) -> pb.Status:
        await self._executors.change(self._access.revoke, request.list)
        return self.get_status()


async def _get_next_step(
    steps: AsyncGenerator[StageProgress, None], preempted: asyncio.Event
) -> StageProgress | None:
    """Return the next step, or None after the last. Raise as soon as `preempted` is set."""
    next_step = asyncio.ensure_future(anext(steps, None))
    preemption = asyncio.ensure_future(preempted.wait())
    try:
        await asyncio.wait([next_step, preemption], return_when=asyncio.FIRST_COMPLETED)
    finally:
        next_step.cancel()
        preemption.cancel()
        await asyncio.gather(next_step, preemption, return_exceptions=True)
    if preempted.is_set():
        raise WrongState(STAGE_PREEMPTED_MESSAGE)
    return next_step.result()
