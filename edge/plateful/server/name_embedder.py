"""Computes the embeddings of new names, outside the write lock and the daemon's own process."""

import asyncio
import logging
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import plateful
from plateful import limits
from plateful.domain.changes import ChangeOptions
from plateful.errors import EngineFailed, NoWeights, TextEncoderDownloading
from plateful.inference import text_encoder, weights
from plateful.server.executors import Executors
from plateful.services.change_runner import ChangeResult, ChangeRunner
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.zero_shot import MissingNameEmbeddings
from plateful.storage.name_embeddings import encode_embedding
from plateful.system import scheduling

log = logging.getLogger(__name__)

_FILES = (weights.SIGLIP_TOKENIZER, weights.SIGLIP_TEXT)
"""The small file first, so that a failure to reach the hub is reported at once."""
_DOWNLOAD_WAIT_SECONDS = 5
"""How long a call waits for the download, and so the interval of its progress. A heuristic."""


class NameEmbedder:
    """Applies changes, and runs the text encoder for those that need it. Not thread-safe."""

    def __init__(
        self, change_runner: ChangeRunner, executors: Executors, weights_directory: Path | None
    ) -> None:
        self._change_runner, self._executors = change_runner, executors
        self._weights_directory = weights_directory
        self._paths: Future[list[Path]] | None = None
        self._process_lock = asyncio.Lock()
        self._dry_run_embeddings: dict[str, bytes] = {}
        """Those that dry runs computed since the last change, which then needs no process."""

    async def apply_change(
        self,
        request: ChangeRequest[Any],
        options: ChangeOptions,
        embeddings: Mapping[str, bytes] | None = None,
    ) -> ChangeResult:
        """Apply `request`. `embeddings` has the encoded ones that are already known, by text."""
        embeddings = self._dry_run_embeddings | dict(embeddings or {})
        if not options.dry_run:
            self._dry_run_embeddings = {}
        while True:  # A concurrent change can edit a name between two attempts.
            try:
                return await self._executors.change(
                    self._change_runner.apply_change, request, options, None, embeddings
                )
            except MissingNameEmbeddings as missing:
                texts = missing.texts
            computed_embeddings = await self._compute_embeddings(texts)
            embeddings |= computed_embeddings
            if options.dry_run:
                entries = list((self._dry_run_embeddings | computed_embeddings).items())
                self._dry_run_embeddings = dict(entries[-limits.MAX_NAMED_CLASSES :])

    async def _compute_embeddings(self, texts: list[str]) -> dict[str, bytes]:
        tokenizer_path, weights_path = (str(p.absolute()) for p in await self._wait_for_files())
        async with self._process_lock:
            log.info("running the text encoder on %d names", len(texts))
            thread_count = scheduling.get_background_worker_count()
            request = text_encoder.EncoderRequest(weights_path, tokenizer_path, thread_count, texts)
            response = await _run_encoder_process(request)
        if response.error:
            self._paths = None  # The next call finds and verifies the files again.
            raise EngineFailed(f"the text encoder failed: {response.error}")
        return dict(zip(texts, map(encode_embedding, np.array(response.embeddings)), strict=True))

    async def _wait_for_files(self) -> list[Path]:
        """Return the paths of `_FILES`, or raise `TextEncoderDownloading` with the progress."""
        future = self._paths
        if not future or (
            future.done() and (future.exception() or not all(map(Path.is_file, future.result())))
        ):
            future = self._paths = Future()
            future.set_running_or_notify_cancel()  # The download outlives a cancelled call.
            # A daemon thread does not delay a shutdown; the next download resumes.
            threading.Thread(target=self._fetch_files, args=(future,), daemon=True).start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), _DOWNLOAD_WAIT_SECONDS)
        except asyncio.TimeoutError:
            byte_count = sum(map(weights.count_downloaded_bytes, _FILES))
            total = sum(file.size for file in _FILES)
            raise TextEncoderDownloading(
                f"the device is downloading the text encoder: {byte_count / 1e6:.0f} of "
                f"{total / 1e6:.0f} MB"
                if 0 < byte_count < total
                else "the device is looking for the text encoder, or verifying it"
            ) from None
        except NoWeights as error:
            raise NoWeights(
                "nothing was changed, as a class with by_name=yes needs the text encoder for a new "
                f"label or description: {error}"
            ) from None

    def _fetch_files(self, future: Future[list[Path]]) -> None:
        try:
            future.set_result([weights.fetch_weights(f, self._weights_directory) for f in _FILES])
        except Exception as error:
            future.set_exception(error)


async def _run_encoder_process(
    request: text_encoder.EncoderRequest,
) -> text_encoder.EncoderResponse:
    """Return the response of a new child process, which a cancellation kills."""
    # `-m` imports from the working directory, so that must be the one that has this package.
    pipe, directory = asyncio.subprocess.PIPE, Path(plateful.__file__).parents[1]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", text_encoder.__name__, stdin=pipe, stdout=pipe, cwd=directory
    )
    try:
        output, _ = await process.communicate(msgspec.json.encode(request))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return text_encoder.EncoderResponse(
            error=f"its process exited with status {process.returncode}; it needs 1.5 GB of memory"
        )
    return msgspec.json.decode(output, type=text_encoder.EncoderResponse)
