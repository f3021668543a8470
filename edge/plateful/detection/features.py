"""The inputs of the detection head: the features of a cell, and those pooled over a box."""

from math import isqrt

import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.inference.detector_network import DetectorOutputs


def compute_cell_features(outputs: DetectorOutputs) -> FloatArray:
    """Return each cell's token followed by its class embedding."""
    return np.hstack([outputs.tokens, outputs.class_embeddings])


def pool_cells(cell_values: FloatArray, boxes: FloatArray) -> FloatArray:
    """Return, for each box, a Gaussian-weighted mean of the rows of the cells under it.

    `boxes` are in fractions of the image. The standard deviation is a quarter of the box's side.
    """
    side = isqrt(len(cell_values))
    cell_centers = (np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) / side
    centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    sigmas = np.maximum(sizes, 1.2 / side) / 4
    distances = np.square((cell_centers - centers[:, None]) / sigmas[:, None]).sum(axis=2)
    weights = np.exp(-np.minimum(distances / 2, 30))
    weights /= weights.sum(axis=1, keepdims=True)
    return np.asarray(weights.astype(np.float32) @ cell_values)


def compute_box_scales(boxes: FloatArray) -> FloatArray:
    """Return each box's width, height, width and height: the units of its regression offsets."""
    return np.tile(np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-3), 2)
