"""The running requests to stage a bundle, which a rollback can pre-empt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from plateful.domain.release_state import Slot
from plateful.errors import WrongState
from plateful.services.gate.results import GateResult

STAGE_PREEMPTED_MESSAGE = "staging was cancelled by a rollback"


@dataclass(frozen=True)
class StageProgress:
    """The progress of a stage, with the fields of the `StageProgress` message."""

    step: str
    release: int = 0
    done: int = 0
    total: int = 0
    result: GateResult | None = None


@dataclass(eq=False)
class StageJob:
    """One request to stage a bundle, which a rollback can pre-empt until it is stored."""

    on_preempted: Callable[[], object] = lambda: None
    """Called on the thread of the rollback."""
    slot: Slot | None = None
    """The bundle, once its signature is verified."""
    shadow_share: float | None = None
    """None for the default, or the current share if the bundle is already staged."""
    is_cancelled: bool = False

    def raise_if_cancelled(self) -> None:
        """Raise `WrongState` if the job was pre-empted or has ended."""
        if self.is_cancelled:
            raise WrongState(STAGE_PREEMPTED_MESSAGE)


class StageJobs:
    """The jobs that a rollback can pre-empt."""

    def __init__(self) -> None:
        self._jobs: set[StageJob] = set()

    @contextmanager
    def register_job(self, job: StageJob) -> Iterator[None]:
        """Let rollbacks pre-empt `job` within the block, and cancel it on exit. Never blocks."""
        self._jobs.add(job)
        try:
            yield
        finally:
            job.is_cancelled = True
            self._jobs.discard(job)

    def discard_job(self, job: StageJob) -> None:
        """Exempt `job`, whose release is stored, from pre-emption."""
        self._jobs.discard(job)

    def preempt_jobs(self, release: int | None) -> list[str]:
        """Pre-empt the jobs of `release`, or all if it is None, and return their known digests."""
        digests = []
        for job in self._jobs.copy():
            if not job.is_cancelled and release in (None, job.slot and job.slot.release):
                job.is_cancelled = True
                job.on_preempted()
                digests += [job.slot.sha256] if job.slot else []
        return digests
