"""Small synthetic trays, and a classifier that finds their dishes by colour, for the trackers."""

import cv2
import numpy as np

from benchmarks.synthetic_video import SyntheticVideo
from plateful.camera.frames import Frame
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse

WIDTH, HEIGHT = 144, 108
DISH_COLOURS = {"pizza": (210, 40, 30), "salad": (40, 170, 50), "rice": (235, 225, 60)}
_DISH_CENTRES = {"pizza": (24, 22), "salad": (64, 24), "rice": (44, 50)}
_DISH_RADIUS = 13


def draw_tray(*dishes, seed=0):
    """Return a tray with cutlery and a textured disc for each dish. `seed` moves them."""
    rng = np.random.default_rng(seed)
    tray = np.full((70, 92, 3), (175, 180, 190), np.uint8)
    cv2.line(tray, (84 - 4 * seed, 40), (82 - 4 * seed, 64), (40, 40, 45), 2)
    for dish, centre in _DISH_CENTRES.items():
        centre = tuple((centre + rng.integers(-5, 6, 2)).tolist())
        shading = cv2.resize(rng.uniform(0.6, 1, (23, 30)), (92, 70))[..., None]
        if dish in dishes:
            mask = cv2.circle(np.zeros((70, 92), np.uint8), centre, _DISH_RADIUS, 1, -1) > 0
            tray[mask] = (shading * DISH_COLOURS[dish])[mask]
    return tray


def create_video(counter="plain", **options):
    """Return an empty script on a `plain`, `dim` or `textured` counter."""
    texture = cv2.resize(np.random.default_rng(0).normal(0, 20, (30, 12)), (WIDTH, HEIGHT))
    levels = {"plain": 110, "dim": 45, "textured": 110 + texture[..., None]}[counter]
    image = (np.zeros((HEIGHT, WIDTH, 3)) + levels).astype(np.uint8)
    return SyntheticVideo(image, **{"noise": 1.5} | options)


def generate_frames(video):
    """Yield each image of `video` as a frame that is its own thumbnail."""
    for index, image in enumerate(video):
        yield Frame(index / video.frame_rate, image, image.copy)


def classify_by_colour(pixels, tray_id):
    """Return a bill with each dish of which at least half is visible."""
    response = ClassifyItemsResponse(width=WIDTH, height=HEIGHT, transaction_id=tray_id)
    directions = pixels / np.linalg.norm(pixels + 1.0, axis=2, keepdims=True)
    for label, colour in DISH_COLOURS.items():
        rows, columns = np.nonzero(directions @ colour > 0.985 * np.linalg.norm(colour))
        if len(rows) > 0.5 * np.pi * _DISH_RADIUS**2:
            left, right, top, bottom = np.quantile([columns, rows], [0.01, 0.99], 1).T.ravel()
            box = {"left": left, "top": top, "right": right + 1, "bottom": bottom + 1}
            response.items.add(label=label, box={key: int(side) for key, side in box.items()})
    response.totals.needs_review = not response.items
    return response
