"""PyTorch backbones, feature extraction, and predictions by the device's decision rule."""
