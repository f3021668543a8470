"""A test double for the detector network, which finds the dishes of `support.trays` by colour.

Run as a script, this file is the daemon with that double. Everything after the network
runs unchanged, and a pass costs milliseconds instead of seconds.
"""

import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from plateful.detection.queries import load_query_embeddings
from plateful.inference.detector_network import DetectorNetwork, DetectorOutputs

PROGRAM = (os.fspath(Path(__file__)),)
"""The `program` of `launch_daemon`."""
SIDE, MASK_SIDE = 24, 192
TRAY_COLOUR, KNIFE_COLOUR = (120, 120, 125), (48, 48, 58)


def create_outputs(objects, tokens=None):
    """Return outputs with each (query, logit, box) of `objects` in the cell at the box's centre."""
    corners = np.indices((SIDE, SIDE))[::-1].reshape(2, -1).T / SIDE
    boxes = np.hstack([corners, corners + 1 / SIDE]).astype(np.float32)
    queries, logits = ["wall"] * len(boxes), np.full(len(boxes), -12, np.float32)
    for query, logit, box in objects:
        distances = np.square(corners + 0.5 / SIDE - np.add(box[:2], box[2:]) / 2).sum(axis=1)
        cell = np.where(logits > -12, np.inf, distances).argmin()
        queries[cell], logits[cell], boxes[cell] = query, logit, box
    embeddings = np.array([load_query_embeddings((query,))[0] for query in queries])
    tokens = np.zeros((len(boxes), 32), np.float32) if tokens is None else tokens
    scales = np.full(len(boxes), 12, np.float32)
    return DetectorOutputs(boxes, tokens, embeddings, logits / scales - 1, scales)


def compute_colour_outputs(network, image):
    pixels = np.asarray(image.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.NEAREST), int)
    is_tray, is_knife = (np.abs(pixels - c).max(axis=2) < 12 for c in (TRAY_COLOUR, KNIFE_COLOUR))
    objects = []
    if is_tray.mean() > 0.1:
        objects.append(("tray", -1, (0.02, 0.02, 0.98, 0.98)))
        mask = ndimage.binary_opening(~is_tray & ~is_knife, np.ones((4, 4)))
        for rows, columns in ndimage.find_objects(ndimage.label(mask)[0]):
            box = np.array([columns.start, rows.start, columns.stop, rows.stop]) / MASK_SIDE
            objects.append(("food", 0, box))
    colours = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BOX)).reshape(-1, 3) / 255
    tokens = np.sin(colours @ np.random.default_rng(0).normal(0, 4, (3, 32))).astype(np.float32)
    return create_outputs(objects, tokens)


if __name__ == "__main__":
    from plateful.cli import main

    DetectorNetwork.compute_outputs = compute_colour_outputs
    sys.exit(main())
