"""Images and shorthands for the tests of corrections and the review queue."""

from PIL import Image

from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import encode_image

_BISECTION_STEPS = 6


def blend_dishes(first, second, fraction, seed=50):
    """Return a JPEG that is `fraction` of the way from the dish `first` to the dish `second`."""
    return encode_image(Image.blend(draw_dish(first, seed), draw_dish(second, seed), fraction))


def find_ambiguous_image(client, first, second):
    """Return an unknown JPEG whose first two candidates are `first` and `second`, nearly tied."""
    low, high = 0, 1
    for _ in range(_BISECTION_STEPS):
        response = client.classify(jpeg := blend_dishes(first, second, middle := (low + high) / 2))
        confidences = {c.label: c.confidence for c in response.candidates}
        low, high = (middle, high) if confidences[first] > confidences[second] else (low, middle)
    assert not response.label
    assert {candidate.label for candidate in response.candidates[:2]} == {first, second}
    return jpeg


def list_entry_ids(client):
    """Return the ids of the pending entries."""
    return [entry.id for entry in client.list_review_entries()]


def queue_correction(client, image, claim, **options):
    """Submit a correction that must be queued, and return its entry's id."""
    correction = client.correct(image, claim, **options).correction
    assert not correction.applied
    return correction.review_entry_id
