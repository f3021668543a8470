"""The disk cache of TensorRT plans and kernel timings."""

from pathlib import Path

from plateful.engines import engine_cache
from plateful.engines.protocol import Graph
from plateful.engines.tensorrt.builder import BUILDER_VERSION, Plan


class BuildCache:
    """The cached plan of one graph on one platform, and the timing cache of that platform."""

    def __init__(
        self, cache_directory: Path, graph: Graph, platform: str, force_float32: bool = False
    ) -> None:
        plan_key = engine_cache.compute_cache_key(
            platform,
            graph.sha256,
            graph.max_batch_size,
            BUILDER_VERSION,
            force_float32 and "float32",
        )
        self._plan_path = cache_directory / f"tensorrt-{plan_key}.plan"
        self._read_prebuilt, self._network_count = graph.read_prebuilt, graph.network_count
        platform_key = engine_cache.compute_cache_key(platform)
        self._timings_path = cache_directory / f"tensorrt-{platform_key}.timings"

    def load_plan(self) -> Plan | None:
        """Return the cached plan, or else the bundle's prebuilt plan, or else None."""
        stored = engine_cache.read_cache_file(self._plan_path)
        if not stored and (prebuilt := self._read_prebuilt(self._plan_path.name)):
            stored = engine_cache.verify_cache_content(self._plan_path, prebuilt)
        precision, _, serialized_engine = stored.partition(b"\n")
        return Plan(serialized_engine, precision.decode()) if serialized_engine else None

    def load_timings(self) -> bytes:
        """Return the serialized timing cache, or b"" if there is none."""
        return engine_cache.read_cache_file(self._timings_path)

    def store_build(self, plan: Plan, timings: bytes) -> None:
        """Write `plan` and, unless it is empty, `timings`."""
        engine_cache.write_cache_file(
            self._plan_path,
            plan.precision.encode() + b"\n" + plan.serialized_engine,
            self._network_count,
        )
        if timings:
            engine_cache.write_cache_file(self._timings_path, timings)
