"""Synthetic trays with known boxes."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import DISH_LABELS, encode_image

_DISH_POSITIONS = [(60, 60), (520, 80), (80, 420), (560, 400)]


def draw_tray(*dishes, seed=0, positions=_DISH_POSITIONS):
    """Return a 960x720 image of a grey tray with a knife, and each dish's label and box."""
    image, rng = Image.new("RGB", (960, 720), (120, 120, 125)), np.random.default_rng(seed)
    ImageDraw.Draw(image).line((440, 60, 460, 660), "#30303a", 14)
    disc_mask, items = Image.new("L", (200, 200)), []
    ImageDraw.Draw(disc_mask).ellipse((0, 0, 199, 199), 255)
    for dish, position in zip(dishes, positions, strict=False):
        left, top = (position + rng.integers(0, 50, 2)).tolist()
        food = draw_dish(dish, seed).resize((200, 200), box=(140, 100, 260, 220))
        image.paste(food, (left, top), disc_mask)
        items.append((dish, (left, top, left + 200, top + 200)))
    return image, items


@cache
def create_trays():
    """Return four annotated trays, as `Client.learn` takes them."""
    trays = [draw_tray(*np.roll(DISH_LABELS, seed).tolist(), seed=seed) for seed in range(4)]
    return [(items, encode_image(image)) for image, items in trays]


def get_box(item):
    """Return the box of an `Item` message as a tuple."""
    return item.box.left, item.box.top, item.box.right, item.box.bottom


def get_bill_items(client):
    """Return the label, box and exact confidence of each item on a tray that is not a sample."""
    response = client.classify_items(encode_image(draw_tray("rice", "pizza", seed=9)[0]))
    return [(item.label, get_box(item), item.confidence) for item in response.items]
