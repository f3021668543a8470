"""A call's latency if the networks cost nothing: `python -m benchmarks.host_time [fast|accurate]`.

On a GPU, this time dominates. The daemon keeps each network's output for each image in memory, so
that everything else runs on real embeddings, and the timed calls repeat a few frames.
"""

import sys
from functools import partial

import numpy as np

from benchmarks import common, output_cache
from benchmarks.camera_frames import FRAME_SIZES, create_camera_frames
from benchmarks.timing import time_call
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.domain.models import ModelName
from plateful.inference.encoder_runner import EncoderRunner

_KEY_STRIDE_PIXELS = 16
"""A grid of pixels identifies an image, since hashing all of them would add to the time."""
_ROUND_COUNT = 20


def install_memory_cache() -> None:
    """Make every image encoder of this process compute each batch once."""
    output_cache.install_output_cache()
    compute_features = EncoderRunner.compute_features
    features_by_key: dict[tuple[str, bytes], FloatArray] = {}

    def get_features(self: EncoderRunner, pixels: PixelArray) -> FloatArray:
        key = self.cache_key, pixels[:, ::_KEY_STRIDE_PIXELS, ::_KEY_STRIDE_PIXELS].tobytes()
        if key not in features_by_key:
            features_by_key[key] = compute_features(self, pixels)
        return features_by_key[key]

    EncoderRunner.compute_features = get_features  # type: ignore[method-assign]


def main(model: ModelName) -> None:
    """Print the median and the 99th percentile of each frame size."""
    grocery, rows = common.load_grocery(), []
    bundle = common.get_default_bundle(model)
    with common.start_daemon(bundle=bundle, module="benchmarks.host_time") as daemon:
        daemon.client.learn(common.label_by_directory(grocery.train[::4]))
        for name, size in FRAME_SIZES.items():
            frames = create_camera_frames(grocery.test[::155][:16], size)
            time_classify = partial(time_call, daemon.client.classify)
            seconds = list(map(time_classify, frames * (1 + _ROUND_COUNT)))[len(frames) :]
            rows.append([name, *(f"{1000 * s:.1f}" for s in np.percentile(seconds, [50, 99]))])
    common.print_table(["Through gRPC", "Median, ms", "p99, ms"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        from plateful.cli import main as run_cli

        install_memory_cache()
        run_cli()
    else:
        main("accurate" if sys.argv[1:] == ["accurate"] else "fast")
