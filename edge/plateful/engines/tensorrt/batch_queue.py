"""Dynamic batching: the queue between an engine's callers and its GPU thread."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from plateful.engines.protocol import Outputs
from plateful.errors import EngineFailed


@dataclass(frozen=True)
class Job:
    """Images that fit in one batch, and the future for their outputs."""

    pixels: NDArray[np.uint8]
    outputs: Future[Outputs] = field(default_factory=Future)


class BatchQueue:
    """A queue that splits long calls into jobs, and merges pending jobs into batches."""

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._condition = threading.Condition()
        self._pending_jobs: deque[Job] = deque()
        self._active_call_count = 0
        self._is_closed = False

    def submit_and_wait(self, pixels: NDArray[np.uint8]) -> list[Outputs]:
        """Return the outputs for `pixels`, one element per job."""
        with self._condition:
            if self._is_closed:
                raise EngineFailed("The engine is closed.")
            self._active_call_count += 1
        try:
            # Queue one job at a time, so that a single image never waits for the whole of a long
            # call.
            chunks = (
                pixels[start : start + self._max_batch_size]
                for start in range(0, len(pixels), self._max_batch_size)
            )
            return [self._run_job(Job(chunk)) for chunk in chunks]
        finally:
            with self._condition:
                self._active_call_count -= 1
                self._condition.notify()

    def _run_job(self, job: Job) -> Outputs:
        with self._condition:
            self._pending_jobs.append(job)
            self._condition.notify()
        return job.outputs.result()

    def take_batch(self) -> list[Job]:
        """Wait for a job, and return the oldest jobs that fit in one batch.

        Return an empty list once the queue is closed and every call has finished.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self._pending_jobs or (self._is_closed and not self._active_call_count)
            )
            jobs, remaining_capacity = [], self._max_batch_size
            while self._pending_jobs and len(self._pending_jobs[0].pixels) <= remaining_capacity:
                jobs.append(self._pending_jobs.popleft())
                remaining_capacity -= len(jobs[-1].pixels)
            return jobs

    def close(self) -> None:
        """Reject new calls. Calls in progress run to completion."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
