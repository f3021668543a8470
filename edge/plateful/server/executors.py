"""The thread pools that run the calls' work, so that the event loop only transfers messages."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar, cast

from plateful import limits
from plateful.errors import Overloaded
from plateful.server.pressure import growth_monitor
from plateful.system import metrics, scheduling

T = TypeVar("T")


class BoundedExecutor:
    """A thread pool with a bounded queue. A job that is cancelled while queued never starts.

    If `run_task` is given, it is called on the worker thread with each job, and must run it.
    """

    def __init__(
        self, name: str, thread_count: int, run_task: Callable[..., Any] | None = None
    ) -> None:
        self.thread_count, self._run_task = thread_count, run_task
        self._name, self._pending_count = name, 0
        self._pool = ThreadPoolExecutor(thread_count, name)
        self._queue_seconds = metrics.STAGE_SECONDS.labels(f"{name} queue")
        metrics.QUEUE_DEPTH.labels(name).set_function(lambda: self._pending_count)

    async def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)` from a worker; raise `Overloaded` if the queue is full."""
        if self._pending_count >= self.thread_count + limits.MAX_QUEUED_CALLS:
            raise Overloaded(f"the {self._name} queue is full; try again shortly")
        self._pending_count += 1
        submitted_at = time.perf_counter()
        # The executor keeps a cancelled job until a thread is free, so `run_job` refers to the
        # arguments only through this list.
        jobs = [partial(function, *arguments)]

        def run_job() -> T:
            self._queue_seconds.observe(time.perf_counter() - submitted_at)
            return cast(T, self._run_task(jobs[0])) if self._run_task else jobs[0]()

        future = self._pool.submit(copy_context().run, run_job)
        future.add_done_callback(lambda _: jobs.clear())
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._pending_count -= 1
            del future  # Breaks the cycle from its exception through this frame.

    async def run_generator(self, generator: Generator[T, None, None]) -> AsyncGenerator[T, None]:
        """Yield the items of `generator`, one per job. Closing it is safe only with one thread."""
        try:
            while (item := await self(next, generator, None)) is not None:
                yield item
        finally:
            self._pool.submit(generator.close)

    def close(self) -> None:
        """Cancel the queued jobs, and wait for the running ones."""
        self._pool.shutdown(cancel_futures=True)


class Executors:
    """One executor for each kind of work, so that no kind queues behind another."""

    def __init__(self, concurrency: int) -> None:
        # One thread more than the engine's concurrency, so that decoding overlaps inference.
        self.classify = BoundedExecutor("classify", concurrency + 1, scheduling.run_foreground_task)
        self.prepare = BoundedExecutor("prepare", concurrency, scheduling.run_background_task)
        self.change = BoundedExecutor("change", 1)
        self.read = BoundedExecutor("read", 2)
        self.decisions = BoundedExecutor("decisions", 1)
        self.export = BoundedExecutor("export", 1)
        self.update = BoundedExecutor("update", 1, growth_monitor.run_exempt)

    def close(self) -> None:
        """Close every executor."""
        for executor in vars(self).values():
            executor.close()
