"""Runs a network on the best engine that passes its reference check, under the watchdog."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from plateful.bundles.networks import NetworkGraphs
from plateful.domain.arrays import FloatArray
from plateful.engines import tensorrt
from plateful.engines.protocol import Engine, Graph, read_cpu_flags
from plateful.errors import EngineFailed

Backend = Literal["auto", "tensorrt", "cpu"]
Precision = Literal["auto", "int8", "float"]
ReferenceCheck = Callable[[Engine], None]
"""A function that raises `EngineFailed` unless the engine reproduces the reference outputs."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkRunner:
    """The base of each network's runner: the state that the watchdog reads."""

    call_start_times: dict[int, float] = field(default_factory=dict)
    """The monotonic start time of each engine call in progress, by thread id."""
    failure_event: threading.Event = field(default_factory=threading.Event)
    """Set when the engine fails."""

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Record the start of the block's engine call, and its failure."""
        self.call_start_times[threading.get_ident()] = time.monotonic()
        try:
            yield
        except EngineFailed:
            self.failure_event.set()
            raise
        finally:
            del self.call_start_times[threading.get_ident()]


def check_finite(engine: Engine, *outputs: FloatArray) -> None:
    """Raise `EngineFailed` if any of the `outputs` of `engine` is infinite or NaN."""
    if not all(np.isfinite(output).all() for output in outputs):
        raise EngineFailed(f"{engine.backend} returned non-finite features")


def open_verified_engine(
    network: NetworkGraphs,
    check: ReferenceCheck,
    cache_directory: Path,
    backend: Backend,
    precision: Precision,
) -> tuple[Engine, tuple[str, ...]]:
    """Return the first engine that passes `check`, and the reason for each fallback.

    The order is TensorRT, if there is a GPU, then the CPU; each from its fastest precision to FP32.
    TensorRT uses INT8 only on request, because its speedup on a GPU has not been measured.
    """
    factories: dict[str, Callable[[], Engine]] = {}
    graph, int8_graph = network.graph, None if precision == "float" else network.int8_graph
    if backend != "cpu" and tensorrt.is_gpu_present():
        create_gpu_engine = partial(tensorrt.TensorRTEngine, cache_directory=cache_directory)
        if int8_graph and precision == "int8":
            factories["TensorRT in INT8"] = partial(create_gpu_engine, int8_graph)
        factories["TensorRT"] = partial(create_gpu_engine, graph)
        factories["TensorRT in float32"] = partial(create_gpu_engine, graph, force_float32=True)
    if backend != "tensorrt":
        if int8_graph and (precision == "int8" or is_int8_faster(network)):
            factories["the CPU in INT8"] = partial(_create_cpu_engine, int8_graph, cache_directory)
        factories["the CPU at its fastest precision"] = partial(
            _create_cpu_engine, graph, cache_directory
        )
        factories["the CPU in float32"] = partial(
            _create_cpu_engine, graph, cache_directory, force_float32=True
        )
    failures: dict[str, str] = {}
    for description, create_engine in factories.items():
        try:
            return load_checked_engine(create_engine, check), tuple(failures.values())
        except EngineFailed as error:
            failures.setdefault(str(error), f"not running on {description}: {error}")
            log.warning("%s is not running on %s: %s", network.name, description, error)
    causes = "; ".join(failures.values())
    raise EngineFailed(causes or "backend=tensorrt needs an NVIDIA GPU, and none was found")


def is_int8_faster(network: NetworkGraphs) -> bool:
    """Return whether this CPU computes the INT8 graph of `network` exactly, and fastest."""
    return has_vnni() or ("avx2" in read_cpu_flags() and not network.int8_needs_vnni)


def has_vnni() -> bool:
    """Return whether the CPU has VNNI, whose sums of 8-bit products never saturate."""
    return not read_cpu_flags().isdisjoint({"avx_vnni", "avx512_vnni"})


def _create_cpu_engine(graph: Graph, cache_directory: Path, force_float32: bool = False) -> Engine:
    from plateful.engines.cpu import CpuEngine

    return CpuEngine(graph, cache_directory, force_float32=force_float32)


def load_checked_engine(create_engine: Callable[[], Engine], check: ReferenceCheck) -> Engine:
    """Return an engine from `create_engine` that passes `check`.

    A valid graph occasionally loads incorrectly, so a failed check is retried once on a new engine.
    """
    for is_last_attempt in (False, True):
        engine = create_engine()
        try:
            check(engine)
        except EngineFailed as error:
            engine.close()
            if is_last_attempt:
                raise
            log.warning("reloading the engine: %s", error)
        else:
            break
    return engine
