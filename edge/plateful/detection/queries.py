"""The text queries of the detector, whose embeddings ship with the package.

`python -m plateful_trainer.export.detector_queries` writes the embeddings. The lists are
model-written, and name general kinds of things rather than any site's classes.
"""

from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from plateful.domain.arrays import FloatArray

EMBEDDINGS_PATH = Path(__file__).with_name("queries.safetensors")


def _split_queries(text: str) -> tuple[str, ...]:
    return tuple(text.split(", "))


ITEM_QUERIES = _split_queries(
    "food, dish, meal, plate of food, bowl of food, bowl of soup, salad, dessert, cake, pastry, "
    "bread, bread roll, sandwich, burger, pizza, pasta, rice, noodles, meat, fish, vegetables, "
    "fruit, apple, orange, banana, egg, cheese, snack, cookie, yogurt, yogurt cup, bottle, "
    "bottle of water, drink, drink can, carton, packaged food, bag of chips, candy bar, "
    "food container, cup of coffee, glass of juice"
)
HAND_QUERIES = _split_queries("hand, arm")
TRAY_QUERIES = _split_queries("tray, empty tray")
SURFACE_QUERIES = TRAY_QUERIES + _split_queries("empty plate, empty shelf")
"""What an image must show to count as empty, if the device has no image of its own scene."""
NON_ITEM_QUERIES = (
    HAND_QUERIES
    + SURFACE_QUERIES
    + _split_queries(
        "plate, empty glass, person, human face, sleeve, fork, knife, spoon, chopsticks, cutlery, "
        "napkin, paper, receipt, mobile phone, wallet, keys, coin, credit card, watch, table, "
        "shelf, refrigerator, floor, wall"
    )
)


@cache
def load_query_embeddings(queries: tuple[str, ...]) -> FloatArray:
    """Return the L2-normalized embedding of each of `queries`."""
    embeddings = safetensors.numpy.load_file(EMBEDDINGS_PATH)
    return np.array([embeddings[query] for query in queries], np.float32)
