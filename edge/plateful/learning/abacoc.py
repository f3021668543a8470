"""ABACOC: an online, nonparametric classifier that covers the input space with balls.

De Rosa, Orabona and Cesa-Bianchi, "The ABACOC Algorithm", ICDM 2015 (arXiv 1508.04912). The nearest
ball's vote is the prediction. A sample inside that ball updates it, and one outside adds a ball.
The public names in this module are a released interface.

>>> cover = Auto(width=1, classes=2)
>>> for x, y in [(0.0, 0), (4.0, 1), (1.0, 0)]:
...     cover.learn(np.array([x]), y)
>>> cover.centres[:, 0].tolist(), cover.predict(np.array([3.0]))
([0.5, 4.0], 1)
"""

from abc import ABC, abstractmethod
from math import sqrt

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray

_AUTO_DIMENSION = 2
"""The intrinsic dimension d that AUTO assumes, as in the authors' implementation."""
_INITIAL_BALL_CAPACITY = 16
"""The initial length of the array of balls, which doubles when it is full."""


class Cover(ABC):
    """A set of `size` balls, each with a centre of `width` features and `classes` label counts.

    With `adjust`, a centre is the running mean of the samples that its ball classified correctly.
    """

    def __init__(self, width: int, classes: int, adjust: bool, seed: int) -> None:
        self.adjust = adjust
        self.size = 0
        self._rng = np.random.default_rng(seed)
        self._balls = np.zeros(
            _INITIAL_BALL_CAPACITY,
            [
                ("centre", np.float32, (width,)),
                ("label_counts", np.int32, (classes,)),
                ("squared_norm", np.float32),
                ("initial_radius", np.float32),
                ("mistake_count", np.int32),
                ("weight", np.int32),
            ],
        )

    @property
    def centres(self) -> FloatArray:
        """The centres, with shape (size, width)."""
        return self._balls["centre"][: self.size]

    @property
    def counts(self) -> IntArray:
        """The number of samples of each label in each ball, with shape (size, classes)."""
        return self._balls["label_counts"][: self.size]

    @abstractmethod
    def learn(self, x: FloatArray, y: int) -> None:
        """Update the cover with one sample `x` of label `y`."""

    def predict(self, x: FloatArray) -> int | None:
        """Return the vote of the ball nearest to `x`, or None if there is no ball."""
        return self._predict_label(self._find_nearest_ball(x)[0]) if self.size else None

    def _predict_label(self, ball: int) -> int:
        return int(self.counts[ball].argmax())

    def _find_nearest_ball(self, x: FloatArray) -> tuple[int, float]:
        """Return the index of the nearest centre and its Euclidean distance from `x`."""
        squared_norms = self._balls["squared_norm"][: self.size]
        ball = int((squared_norms - 2 * (self.centres @ x.astype(np.float32))).argmin())
        return ball, float(np.linalg.norm(self.centres[ball] - x))

    def _add_ball(
        self, x: FloatArray, y: int, radius: float = 0.0, evicted_ball: int | None = None
    ) -> None:
        if self.size == len(self._balls):
            self._balls = np.concatenate([self._balls, np.zeros_like(self._balls)])
        ball = self.size if evicted_ball is None else evicted_ball
        self.size += evicted_ball is None
        self._balls[ball] = (x, 0, x @ x, radius, 0, 1)
        self.counts[ball, y] = 1

    def _update_ball(self, ball: int, x: FloatArray, y: int) -> None:
        """Update `ball` with a sample inside it. The vote is evaluated before `y` is counted."""
        if self.counts[ball].argmax() != y:
            self._balls["mistake_count"][ball] += 1
        elif self.adjust:
            self._balls["weight"][ball] += 1
            centre = self.centres[ball]
            centre += (x - centre) / self._balls["weight"][ball]
            self._balls["squared_norm"][ball] = centre @ centre
        self.counts[ball, y] += 1


class Auto(Cover):
    """The AUTO variant: a ball of initial radius R has radius R m^(-1/(2+d)) after m mistakes.

    `adjust` selects AUTO-ADJ. A nonzero `budget` selects FIX: at `budget` balls, a new ball evicts
    an existing one with probability proportional to m + 1.
    """

    def __init__(
        self, width: int, classes: int, adjust: bool = True, budget: int = 0, seed: int = 0
    ) -> None:
        super().__init__(width, classes, adjust, seed)
        self.budget = budget

    @property
    def radii(self) -> FloatArray:
        """The current radius of each ball."""
        return self._compute_radii(slice(self.size))

    def _compute_radii(self, balls: int | slice) -> FloatArray:
        mistake_counts = np.maximum(self._balls["mistake_count"][balls], 1)
        divisors = mistake_counts ** (1 / (2 + _AUTO_DIMENSION))
        radii: FloatArray = self._balls["initial_radius"][balls] / divisors
        return radii

    def plant(self, x: FloatArray, y: int, radius: float, votes: int) -> None:
        """Add a ball at `x` that already summarises `votes` samples of label `y`."""
        self._add_ball(x, y, radius)
        self.counts[-1, y] = self._balls["weight"][self.size - 1] = votes

    def learn(self, x: FloatArray, y: int) -> None:
        """Update the nearest ball if it contains `x`, or add a ball that reaches to its centre."""
        if self.size == 0:
            self._add_ball(x, y)
            return
        ball, distance = self._find_nearest_ball(x)
        if self.size == 1:
            # The first two radii are the distance to the first sample with a different label.
            if y != self._predict_label(ball):
                self._balls["initial_radius"][ball] = distance
                self._add_ball(x, y, distance)
        elif distance <= self._compute_radii(ball):
            self._update_ball(ball, x, y)
        else:
            evicted_ball = self._select_ball_to_evict() if self.size == self.budget else None
            self._add_ball(x, y, distance, evicted_ball)

    def _select_ball_to_evict(self) -> int:
        weights = self._balls["mistake_count"][: self.size] + 1
        return int(self._rng.choice(self.size, p=weights / weights.sum()))


class Base(Cover):
    """The BASE variant: all balls have the radius t^(-1/(2+d)), with t `time` and d `dimension`.

    When the ball count would exceed `capacity` (2 / radius)^d, d increases and a new phase starts
    with no balls. With two classes the vote is randomised; with more, and in BASE-ADJ (`adjust`),
    it is the majority label. This variant has not been checked against the paper.
    """

    def __init__(
        self, width: int, classes: int, adjust: bool = False, capacity: float = 1.0, seed: int = 0
    ) -> None:
        super().__init__(width, classes, adjust, seed)
        self.capacity = capacity
        self.dimension = 1
        self.time = 0

    @property
    def radius(self) -> float:
        """The current radius of every ball."""
        return float(max(self.time, 1) ** (-1 / (2 + self.dimension)))

    def learn(self, x: FloatArray, y: int) -> None:
        """Update the nearest ball if it contains `x`, or add a ball, which may start a phase."""
        self.time += 1
        if self.size:
            ball, distance = self._find_nearest_ball(x)
            if distance <= self.radius:
                self._update_ball(ball, x, y)
                return
        dimension, radius = self.dimension, self.radius
        while self.size + 1 > self.capacity * (2 / radius) ** dimension:
            dimension += 1
        if dimension > self.dimension:
            self.dimension, self.size, self.time = dimension, 0, 1
        self._add_ball(x, y)

    def chance_of_one(self, ball: int) -> float:
        """Return the probability that the randomised binary vote of `ball` is label 1."""
        sample_count = int(self.counts[ball].sum())
        laplace_estimate = (int(self.counts[ball, 1]) + 1) / (sample_count + 2)
        return min(max(0.5 + (laplace_estimate - 0.5) * sqrt(sample_count + 2), 0.0), 1.0)

    def _predict_label(self, ball: int) -> int:
        if self.adjust or self.counts.shape[1] != 2:
            return super()._predict_label(ball)
        return int(self._rng.random() < self.chance_of_one(ball))
