"""The default networks' weights: pinned files of the model hub, and their download.

A directory of weights, which an offline device takes as `--weights`, has each `WeightsFile` under
its `name`. So does the download cache.
"""

import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from plateful.errors import NoWeights
from plateful.inference.tensor_files import RangeReader, create_file_reader, select_tensors
from plateful.system.files import (
    compute_file_sha256,
    create_directory,
    replace_file_durably,
    translate_write_errors,
)

log = logging.getLogger(__name__)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read when `huggingface_hub` is first imported.

_PROGRESS_INTERVAL_SECONDS = 5


@dataclass(frozen=True)
class WeightsFile:
    """A file of the model hub at a pinned revision, or some of its tensors."""

    name: str
    """The file name in a directory of weights."""
    repository: str
    revision: str
    size: int
    sha256: str
    """`size` and `sha256` describe the file `name`, which has only the selected tensors."""
    tensor_prefixes: tuple[str, ...] = ()
    """The name prefixes of the selected tensors. If it is empty, the whole file is selected."""
    hub_filename: str = "model.safetensors"


_SIGLIP = "google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
DENSENET = WeightsFile(
    "model.safetensors",
    "timm/densenet201.tv_in1k",
    "8d2e0f14ef7363343a1a15d6535db01e161ab3a9",
    81_113_690,
    "0f5db56213cd09ba5b4c53ddcdab0ae1c9a11bbd8fc07f0da71b0c099b2fd971",
)
SIGLIP_IMAGE = WeightsFile(
    "siglip2-image.safetensors",
    *_SIGLIP,
    371_561_656,
    "90606105a4ffa90ac44b99a01272f8cbbe7632ec56a4c7dfe09ae0501682807d",
    ("vision_model.",),
)
SIGLIP_TEXT = WeightsFile(
    "siglip2-text.safetensors",
    *_SIGLIP,
    1_129_238_664,
    "325421d6b19e023ba08c05cd3cbd8670c0d1666f2dafe81d1ef2893bff350784",
    ("text_model.", "logit_"),
)
SIGLIP_TOKENIZER = WeightsFile(
    "siglip2-tokenizer.json",
    *_SIGLIP,
    34_363_039,
    "cb9140fae3ac5122c972d37adf83e1248471a38147ad76f8215c8872c6fd8322",
    hub_filename="tokenizer.json",
)
OWLVIT = WeightsFile(
    "owlvit.safetensors",
    "google/owlvit-base-patch32",
    "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    357_798_384,
    "26a16a84d756a53a3135733d55434d36508192f6f70877ad22d62f0b51b4c47d",
    ("owlvit.vision_model.", "box_head.", "class_head.", "layer_norm."),
)


def get_cache_directory() -> Path:
    """Return the directory of downloaded weights, which is below `$HF_HOME`."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "plateful")


def find_weights(file: WeightsFile, directory: Path | None = None) -> Path | None:
    """Return a local file with the tensors of `file`, or None if there is none.

    A file in `directory` is the user's choice, so it may have any digest. A cached one must match.
    """
    if directory and (directory / file.name).is_file():
        return directory / file.name
    return _find_cached_copy(file)


def fetch_weights(file: WeightsFile, directory: Path | None = None) -> Path:
    """Return what `find_weights` finds, or else download `file`. Raise `NoWeights` on failure."""
    return find_weights(file, directory) or save_weights(file, get_cache_directory())


def compute_weights_sha256(file: WeightsFile, path: Path, directory: Path | None) -> str:
    """Return the digest of the weights at `path`, which is `fetch_weights(file, directory)`."""
    return compute_file_sha256(path) if path.parent == directory else file.sha256


def is_intact(file: WeightsFile, path: Path) -> bool:
    """Return whether `path` has exactly the content of `file`."""
    return path.is_file() and compute_file_sha256(path) == file.sha256


def save_weights(file: WeightsFile, directory: Path) -> Path:
    """Write `file` into `directory`, from a cache or the hub, and return its path.

    An interrupted call resumes. Concurrent calls, from any processes, download the file once.
    """
    path, partial_path = directory / file.name, _get_partial_path(file, directory)
    with translate_write_errors(directory):
        create_directory(directory)
        lock = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if is_intact(file, path):
                return path
            source = _find_cached_copy(file)
            read_range = create_file_reader(source) if source else partial(_download_range, file)
            with partial_path.open("ab") as output_file:
                _append_missing_bytes(file, read_range, output_file)
            if (actual := compute_file_sha256(partial_path)) != file.sha256:
                partial_path.unlink()
                raise _create_error(file, f"its SHA-256 is {actual}, expected {file.sha256}")
            replace_file_durably(partial_path, path)
        finally:
            os.close(lock)
    return path


def count_downloaded_bytes(file: WeightsFile) -> int:
    """Return how much of `file` is in the download cache, without verifying it."""
    directory = get_cache_directory()
    for path in _get_partial_path(file, directory), directory / file.name:
        with suppress(OSError):
            return path.stat().st_size
    return 0


def _get_partial_path(file: WeightsFile, directory: Path) -> Path:
    return directory / f".{file.name}.partial"


def _find_cached_copy(file: WeightsFile) -> Path | None:
    """Return an intact earlier download, or the hub's complete file from the hub's own cache."""
    import huggingface_hub

    hub_path = huggingface_hub.try_to_load_from_cache(
        file.repository, file.hub_filename, revision=file.revision
    )
    for path in get_cache_directory() / file.name, hub_path:
        if isinstance(path, str | Path):
            with suppress(OSError, ValueError):
                digest = hashlib.sha256()
                for chunk in _read_selection(file, create_file_reader(Path(path))):
                    digest.update(chunk)
                if digest.hexdigest() == file.sha256:
                    return Path(path)
    return None


def _read_selection(file: WeightsFile, read_range: RangeReader, offset: int = 0) -> Iterator[bytes]:
    """Yield the bytes of `file` from `offset` on. `read_range` reads a file that contains them."""
    header, ranges = b"", [(0, file.size)]
    if file.tensor_prefixes:
        header, ranges = select_tensors(read_range, file.tensor_prefixes)
    if (size := len(header) + sum(stop - start for start, stop in ranges)) != file.size:
        raise ValueError(f"expected {file.size} bytes, got {size}")
    yield header[offset:]
    offset = max(0, offset - len(header))
    for start, stop in ranges:
        if start + offset < stop:
            yield from read_range(start + offset, stop)
        offset = max(0, offset - (stop - start))


def _append_missing_bytes(
    file: WeightsFile, read_range: RangeReader, output_file: IO[bytes]
) -> None:
    """Complete `output_file`, and log the progress."""
    logged_at = float("-inf")
    try:
        for chunk in _read_selection(file, read_range, output_file.tell()):
            output_file.write(chunk)
            is_complete = output_file.tell() == file.size
            if is_complete or time.monotonic() > logged_at + _PROGRESS_INTERVAL_SECONDS:
                logged_at = time.monotonic()
                megabytes = output_file.tell() / 1e6, file.size / 1e6
                log.info("downloading %s: %.0f of %.0f MB", file.name, *megabytes)
    except ValueError as error:
        raise _create_error(file, str(error)) from None


def _download_range(file: WeightsFile, start: int, stop: int) -> Iterator[bytes]:
    """Yield bytes `start` to `stop` of the hub's file. Reconnect while attempts make progress."""
    import huggingface_hub.constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = huggingface_hub.hf_hub_url(file.repository, file.hub_filename, revision=file.revision)
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    while start < stop:
        first_offset, failure = start, "the response ended early"
        headers["Range"] = f"bytes={start}-{stop - 1}"
        try:
            with huggingface_hub.get_session().stream(
                "GET", url, headers=headers, timeout=timeout, follow_redirects=True
            ) as response:
                response.raise_for_status()
                # A proxy may ignore the range, and send the whole file with status 200.
                offset = start if response.status_code == 206 else 0
                for chunk in response.iter_bytes():
                    yield chunk[start - offset : stop - offset]
                    offset += len(chunk)
                    start = max(start, offset)
                    if start >= stop:
                        return
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            failure = str(error).partition("\n")[0] or type(error).__name__
        if start == first_offset:
            raise _create_error(file, failure)


def _create_error(file: WeightsFile, cause: str) -> NoWeights:
    return NoWeights(
        f"could not download {file.name} from {file.repository} ({cause}). Try again, or run "
        "`plateful weights download DIRECTORY` on another machine and pass --weights DIRECTORY"
    )
