"""Synthetic dish images, for the demo and for a bundle's reference images."""

from math import cos, pi, sin
from random import Random

from PIL import Image, ImageDraw

DISHES = {
    "pizza": ("#e9b64f", "#a5261d", 24, 17, 11),
    "salad": ("#3f7d2b", "#9ad04f", 3, 24, 70),
    "tomato soup": ("#cf3f22", "#f0d9a0", 4, 10, 7),
    "blueberries": ("#1b1e3d", "#4a5aa8", 24, 10, 150),
    "rice": ("#ddd6c0", "#fffdf4", 5, 4, 900),
}
"""Each dish's base colour, and its polygons' colour, vertex count, radius in pixels and count."""


def draw_dish(dish: str, seed: int) -> Image.Image:
    """Return a 400x320 image of a plate of `dish`; `seed` varies the background and geometry."""
    base_colour, polygon_colour, vertex_count, polygon_radius, polygon_count = DISHES[dish]
    rng = Random(f"{dish} {seed}")
    shade = rng.randint(70, 170)
    image = Image.new("RGB", (400, 320), (shade + rng.randint(0, 40), shade, shade - 20))
    draw = ImageDraw.Draw(image)
    x, y, radius = rng.uniform(180, 220), rng.uniform(145, 175), rng.uniform(95, 120)
    draw.regular_polygon((x, y, radius + 24), 90, fill="#f4f4f0", outline="#bbbbbb")
    draw.regular_polygon((x, y, radius), 90, fill=base_colour)
    for _ in range(polygon_count):
        distance, angle = (radius - polygon_radius) * rng.random() ** 0.5, rng.uniform(0, 2 * pi)
        circle = (x + distance * cos(angle), y + distance * sin(angle), polygon_radius)
        rotation = rng.uniform(0, 360)
        draw.regular_polygon(circle, vertex_count, rotation, polygon_colour, outline=base_colour)
    return image
