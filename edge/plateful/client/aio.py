"""The asyncio client.

Each method runs the `Client` method on a thread, so that neither file I/O nor an RPC blocks the
event loop. Cancelling the task also cancels the RPC on the daemon.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from plateful.client import Client
from plateful.client.connection import CANCELLATION_SCOPE, CancellationScope
from plateful.errors import TimedOut, Unavailable

P = ParamSpec("P")
T = TypeVar("T")
_MAX_THREADS = 64
"""The number of concurrent calls; further calls are queued. A heuristic."""


def _wrap_method(
    sync_method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Return a coroutine method that runs `sync_method` on a thread."""

    @wraps(sync_method)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run_in_thread(
            CancellationScope(),
            partial(sync_method, self._client, *_adapt_async_iterables(args), **kwargs),
        )

    return method


def _wrap_iterator_method(
    sync_method: Callable[Concatenate[Client, P], Iterator[T]],
) -> Callable[Concatenate["AsyncClient", P], AsyncIterator[T]]:
    """Return an async generator method that advances `sync_method`'s iterator on a thread."""

    @wraps(sync_method)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        scope, items = (
            CancellationScope(),
            partial(sync_method, self._client, *_adapt_async_iterables(args), **kwargs)(),
        )
        try:
            while (item := await self._run_in_thread(scope, lambda: next(items, None))) is not None:
                yield item
        finally:
            scope.cancel()

    return method


def _adapt_async_iterables(arguments: tuple[object, ...]) -> list[Any]:
    """Return `arguments` with each async iterable as a blocking iterator, for gRPC's thread."""
    loop = asyncio.get_running_loop()

    def iterate_blocking(source: AsyncIterator[T]) -> Iterator[T]:
        async def get_next_item() -> T | None:
            return await anext(source, None)

        while (
            item := asyncio.run_coroutine_threadsafe(get_next_item(), loop).result()
        ) is not None:
            yield item

    return [
        iterate_blocking(aiter(argument)) if isinstance(argument, AsyncIterable) else argument
        for argument in arguments
    ]


class AsyncClient:
    """`Client` for asyncio, with the same arguments. Lists and streams are async iterators."""

    def __init__(
        self, server: str | None = None, timeout: float | None = None, **options: Any
    ) -> None:
        self._client = Client(server, timeout, **options)
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "plateful-client")
        self._pending_call_count = 0
        self._last_connection_error: TimedOut | Unavailable | None = None

    async def _run_in_thread(self, scope: CancellationScope, function: Callable[[], T]) -> T:
        context = copy_context()
        context.run(CANCELLATION_SCOPE.set, scope)
        is_queued = self._pending_call_count >= _MAX_THREADS
        error_at_submission = self._last_connection_error

        def run_call() -> T:
            # A queued call fails with the calls ahead of it; otherwise their timeouts accumulate.
            error = self._last_connection_error
            if is_queued and error and error is not error_at_submission:
                raise type(error)(*error.args)
            try:
                return context.run(function)
            except (TimedOut, Unavailable) as failure:
                # A copy has no traceback, which would retain the request.
                self._last_connection_error = type(failure)(*failure.args)
                raise

        self._pending_call_count += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(run_call))
        except asyncio.CancelledError:
            scope.cancel()
            raise
        finally:
            self._pending_call_count -= 1

    async def close(self) -> None:
        """Close the channel, which cancels all active calls."""
        await asyncio.to_thread(self._client.close)
        self._executor.shutdown(wait=False)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    classify = _wrap_method(Client.classify)
    classify_items = _wrap_method(Client.classify_items)
    diff_shelves = _wrap_method(Client.diff_shelves)
    correct = _wrap_method(Client.correct)
    classify_stream = _wrap_iterator_method(Client.classify_stream)
    menu_items = _wrap_iterator_method(Client.menu_items)

    classes = _wrap_iterator_method(Client.classes)
    samples = _wrap_iterator_method(Client.samples)
    menus = _wrap_iterator_method(Client.menus)
    history = _wrap_iterator_method(Client.history)
    export_samples = _wrap_iterator_method(Client.export_samples)
    learn = _wrap_method(Client.learn)
    teach_by_name = _wrap_method(Client.teach_by_name)
    export_pack = _wrap_method(Client.export_pack)
    export_directories = _wrap_method(Client.export_directories)
    import_pack = _wrap_method(Client.import_pack)
    get_request_outcome = _wrap_method(Client.get_request_outcome)
    sample_photo = _wrap_method(Client.sample_photo)
    create_class = _wrap_method(Client.create_class)
    rename = _wrap_method(Client.rename)
    merge = _wrap_method(Client.merge)
    forget = _wrap_method(Client.forget)
    move_samples = _wrap_method(Client.move_samples)
    delete_samples = _wrap_method(Client.delete_samples)
    update_attributes = _wrap_method(Client.update_attributes)
    set_menu = _wrap_method(Client.set_menu)
    update_menu = _wrap_method(Client.update_menu)
    delete_menu = _wrap_method(Client.delete_menu)
    set_default_menu = _wrap_method(Client.set_default_menu)
    get_manifest = _wrap_method(Client.get_manifest)
    get_manifest_image = _wrap_method(Client.get_manifest_image)
    get_catalog_index = _wrap_method(Client.get_catalog_index)
    send_catalog_delta = _wrap_method(Client.send_catalog_delta)
    apply_catalog_file = _wrap_method(Client.apply_catalog_file)
    roll_back_catalog = _wrap_method(Client.roll_back_catalog)
    undo = _wrap_method(Client.undo)
    purge = _wrap_method(Client.purge)

    list_review_entries = _wrap_iterator_method(Client.list_review_entries)
    get_review_image = _wrap_method(Client.get_review_image)
    accept_review_entries = _wrap_method(Client.accept_review_entries)
    reject_review_entries = _wrap_method(Client.reject_review_entries)

    list_decisions = _wrap_iterator_method(Client.list_decisions)
    get_decision_image = _wrap_method(Client.get_decision_image)
    list_class_statistics = _wrap_iterator_method(Client.list_class_statistics)

    wait_until_ready = _wrap_method(Client.wait_until_ready)
    status = _wrap_method(Client.status)
    install = _wrap_method(Client.install)
    stage = _wrap_method(Client.stage)
    run_gate = _wrap_method(Client.run_gate)
    activate = _wrap_method(Client.activate)
    commit = _wrap_method(Client.commit)
    roll_back = _wrap_method(Client.roll_back)
    back_up = _wrap_method(Client.back_up)
    revoke = _wrap_method(Client.revoke)
