"""Random DenseNet weights, with timm's parameter names."""

import numpy as np

from plateful.domain.arrays import NamedArrays

BLOCK_LAYER_COUNTS = {
    "tiny": (2, 2, 2, 2),
    "densenet121": (6, 12, 24, 16),
    "densenet169": (6, 12, 32, 32),
    "densenet201": (6, 12, 48, 32),
}
# DenseNet-BC for ImageNet (Huang et al., CVPR 2017).
_GROWTH_RATE = 32
_STEM_CHANNELS, _BOTTLENECK_CHANNELS = 2 * _GROWTH_RATE, 4 * _GROWTH_RATE


def create_random_weights(name: str = "tiny", seed: int = 0) -> NamedArrays:
    """Return float32 weights for the architecture `name`, a key of `BLOCK_LAYER_COUNTS`."""
    rng = np.random.default_rng(seed)
    weights: NamedArrays = {}

    def add_convolution(key: str, out_channels: int, in_channels: int, kernel_size: int) -> None:
        standard_deviation = np.sqrt(2 / (in_channels * kernel_size**2))  # He initialization.
        shape = (out_channels, in_channels, kernel_size, kernel_size)
        weights[f"features.{key}.weight"] = rng.normal(0, standard_deviation, shape)

    def add_batch_norm(key: str, channel_count: int) -> None:
        weights[f"features.{key}.weight"] = rng.uniform(0.7, 1.1, channel_count)
        weights[f"features.{key}.bias"] = rng.normal(0, 0.1, channel_count)
        weights[f"features.{key}.running_mean"] = rng.normal(0, 0.1, channel_count)
        weights[f"features.{key}.running_var"] = rng.uniform(0.8, 1.5, channel_count)

    channel_count = _STEM_CHANNELS
    add_convolution("conv0", channel_count, 3, 7)
    add_batch_norm("norm0", channel_count)
    for block, layer_count in enumerate(BLOCK_LAYER_COUNTS[name], 1):
        for layer in range(1, layer_count + 1):
            prefix = f"denseblock{block}.denselayer{layer}"
            add_batch_norm(f"{prefix}.norm1", channel_count)
            add_convolution(f"{prefix}.conv1", _BOTTLENECK_CHANNELS, channel_count, 1)
            add_batch_norm(f"{prefix}.norm2", _BOTTLENECK_CHANNELS)
            add_convolution(f"{prefix}.conv2", _GROWTH_RATE, _BOTTLENECK_CHANNELS, 3)
            channel_count += _GROWTH_RATE
        if block < 4:
            add_batch_norm(f"transition{block}.norm", channel_count)
            add_convolution(f"transition{block}.conv", channel_count // 2, channel_count, 1)
            channel_count //= 2
    add_batch_norm("norm5", channel_count)
    return {key: values.astype(np.float32) for key, values in weights.items()}
