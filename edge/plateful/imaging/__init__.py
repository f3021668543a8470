"""Image decoding, cropping and preprocessing."""
