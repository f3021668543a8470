"""The published ABACOC variants, on step-by-step traces and on the paper's 2-D data set."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from plateful.learning.abacoc import Auto, Base


def learn_samples(cover, *samples):
    """Stream one-dimensional (x, label) `samples` through `cover`, and return its centres."""
    for x, y in samples:
        cover.learn(np.array([x], float), y)
    return cover.centres[:, 0].tolist()


def test_auto_matches_reference_trace():
    cover = Auto(1, 2, adjust=False)
    assert cover.predict(np.array([0.0])) is None
    # Samples after the first are ignored until a second label appears.
    assert learn_samples(cover, (0, 0), (1, 0), (4, 1)) == [0, 4]
    assert cover.radii.tolist() == [4, 4]
    # Inside and correct: the label is counted, and the centre does not move.
    assert learn_samples(cover, (1, 0), (-1, 0)) == [0, 4]
    # The first mistake leaves 4 * 1^(-1/4); the second gives 4 * 2^(-1/4).
    learn_samples(cover, (-1, 1))
    assert cover.radii.tolist() == [4, 4]
    learn_samples(cover, (-1, 1))
    assert cover.radii == approx([3.3636, 4], abs=1e-4)
    assert cover.counts.tolist() == [[3, 2], [0, 1]]
    # A sample at distance 3.5 is now outside, and the new ball's radius is that distance.
    assert learn_samples(cover, (-3.5, 1)) == [0, 4, -3.5]
    assert cover.radii[2] == 3.5
    assert [cover.predict(np.array([x])) for x in (-2.0, -1.5, 2.5)] == [1, 0, 1]


def test_auto_adj_moves_centre_only_on_correct_prediction():
    cover = Auto(1, 2)
    assert learn_samples(cover, (0, 0), (10, 1), (2, 0)) == [1, 10]
    assert learn_samples(cover, (4, 0)) == [2, 10]
    assert learn_samples(cover, (5, 1)) == [2, 10]
    assert learn_samples(cover, (-2, 0)) == [1, 10]


def test_auto_evaluates_vote_before_counting_label():
    cover = Auto(1, 2)
    assert learn_samples(cover, (0, 1), (10, 0), (2, 0)) == [0, 10]


def test_budget_evicts_in_proportion_to_mistake_count_plus_one():
    eviction_count = 0
    for seed in range(600):
        cover = Auto(1, 2, adjust=False, budget=2, seed=seed)
        learn_samples(cover, (0, 0), (10, 1), *[(0, 0)] * 3, *[(0, 1)] * 3)
        centres = learn_samples(cover, (100, 1))
        assert centres in ([100, 10], [0, 100])
        eviction_count += centres[0] == 100
    assert eviction_count / 600 == approx((3 + 1) / (3 + 2), abs=0.05)


def test_base_matches_reference_trace():
    cover = Base(1, 2)
    assert learn_samples(cover, (0, 0)) == [0]
    # t = 2: the radius is 2^(-1/3) = 0.794, and 0.7 is inside.
    assert learn_samples(cover, (0.7, 1)) == [0]
    # t = 3: the radius is 0.693, so 0.7 adds a ball; 2 <= 2/0.693.
    assert learn_samples(cover, (0.7, 1)) == approx([0, 0.7])
    # t = 4: 3 <= 2/0.630 = 3.17. At t = 5, 4 > 2/0.585 = 3.42: a new phase in two dimensions.
    assert learn_samples(cover, (2, 1)) == approx([0, 0.7, 2])
    assert learn_samples(cover, (5, 0)) == [5]
    assert (cover.dimension, cover.time) == (2, 1)
    learn_samples(cover, (5, 0))
    assert cover.radius == approx(2**-0.25)


def test_base_votes_randomly_and_base_adj_by_majority():
    samples = [(0, 1), (0.2, 1), (0.1, 0)]
    base, adjusted = Base(1, 2), Base(1, 2, adjust=True)
    assert learn_samples(base, *samples) == [0]
    assert learn_samples(adjusted, *samples) == approx([0.1])
    # q = 3/5 and g = 1/(2 sqrt 5), so P(1) = 1/2 + 0.1 sqrt 5.
    assert base.chance_of_one(0) == approx(0.7236, abs=1e-4)
    assert np.mean([base.predict(np.zeros(1)) for _ in range(2000)]) == approx(0.7236, abs=0.03)
    assert {adjusted.predict(np.zeros(1)) for _ in range(50)} == {1}


@pytest.mark.parametrize(
    ("create_cover", "min_accuracy"),
    [
        (lambda: Base(2, 2), 0.78),
        (lambda: Base(2, 2, adjust=True), 0.78),
        (lambda: Auto(2, 2, adjust=False), 0.85),
        (lambda: Auto(2, 2), 0.85),
        (lambda: Auto(2, 2, budget=100), 0.8),
    ],
    ids=["base", "base-adj", "auto", "auto-adj", "fix"],
)
def test_variant_reaches_online_accuracy_on_banana_dataset(
    dataset_directory, create_cover, min_accuracy
):
    rows = np.loadtxt(dataset_directory / "banana.csv", delimiter=",", skiprows=1)
    cover, correct_count = create_cover(), 0
    for x, y in zip(rows[:, :2], (rows[:, 2] > 0).astype(int), strict=True):
        correct_count += cover.predict(x) == y
        cover.learn(x, y)
    assert correct_count / len(rows) > min_accuracy
    assert cover.size <= (getattr(cover, "budget", 0) or len(rows) / 5)
