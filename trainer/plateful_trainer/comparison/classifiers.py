"""The classical classifiers, each tuned by a cross-validated grid search on its training set."""

import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import nnls
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import KernelCenterer
from sklearn.svm import SVC

from plateful.domain.arrays import FloatArray, IntArray
from plateful.errors import BadRequest
from plateful_trainer.comparison.learners import Learner

_FOLD_COUNT = 3


class MultipleKernel(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer from concatenated descriptors to a weighted sum of one RBF kernel for each.

    The weights maximize the centered kernel alignment with the labels (Cortes, Mohri and
    Rostamizadeh, JMLR 2012). `narrowness` multiplies each gamma; its name is in the JSON report.
    """

    def __init__(self, widths: Sequence[int] = (), narrowness: float = 1.0) -> None:
        self.widths, self.narrowness = widths, narrowness

    def fit(self, vectors: FloatArray, labels: IntArray) -> "MultipleKernel":
        self.train_blocks_, self.weights_ = self._split_blocks(vectors), np.ones(len(self.widths))
        self.gammas_ = [
            self.narrowness / (2 * block.var(axis=0).sum() + 1e-9) for block in self.train_blocks_
        ]
        if len(self.widths) > 1:
            centered = np.stack(
                [KernelCenterer().fit_transform(k).ravel() for k in self._compute_kernels(vectors)]
            )
            target = (labels[:, None] == labels).ravel().astype(np.float32)
            # NNLS on the Gram matrix's Cholesky factor: the same solution, with one row per kernel.
            gram = (centered @ centered.T).astype(np.float64)
            factor = np.linalg.cholesky(gram + 1e-4 * (gram.max() + 1) * np.eye(len(gram)))
            weights = nnls(factor.T, np.linalg.solve(factor, centered @ target))[0] + 1e-12
            self.weights_ = weights / weights.sum()
        return self

    def _split_blocks(self, vectors: FloatArray) -> list[FloatArray]:
        return np.split(vectors, np.cumsum(self.widths)[:-1], axis=1)

    def _compute_kernels(self, vectors: FloatArray) -> list[FloatArray]:
        return list(map(rbf_kernel, self._split_blocks(vectors), self.train_blocks_, self.gammas_))

    def transform(self, vectors: FloatArray) -> FloatArray:
        kernel: FloatArray = np.tensordot(
            self.weights_, np.stack(self._compute_kernels(vectors)), 1
        )
        return kernel


SearchSpace = tuple[Any, dict[str, list[Any]]]
"""An estimator and its parameter grid."""
SearchSpaceFactory = Callable[[Sequence[int], int], SearchSpace]
"""A function of the descriptor widths and the sample count."""


def _create_knn(widths: Sequence[int], sample_count: int) -> SearchSpace:
    neighbor_counts = [count for count in (1, 3, 7, 15) if count <= max(sample_count // 2, 1)]
    return KNeighborsClassifier(weights="distance"), {"n_neighbors": neighbor_counts}


def _create_random_forest(widths: Sequence[int], sample_count: int) -> SearchSpace:
    """Return a random forest (Breiman, 2001) of 100 trees, scikit-learn's default."""
    return RandomForestClassifier(100, random_state=0), {"min_samples_leaf": [1, 3]}


def _create_svm(widths: Sequence[int], sample_count: int) -> SearchSpace:
    pipeline = Pipeline([("kernels", MultipleKernel(widths)), ("svc", SVC(kernel="precomputed"))])
    return pipeline, {"kernels__narrowness": [0.5, 2.0], "svc__C": [1, 10, 100]}


CLASSIFIERS: dict[str, SearchSpaceFactory] = {
    "k-NN": _create_knn,
    "random forest": _create_random_forest,
    "SVM": _create_svm,
}


class GridSearchLearner(Learner):
    """A scikit-learn classifier. It is not incremental: each refit retrains with `best_params`."""

    def __init__(
        self,
        create_search_space: SearchSpaceFactory,
        blocks: Sequence[FloatArray],
        labels: IntArray,
    ) -> None:
        super().__init__()
        if (largest_class_size := np.bincount(labels).max()) < _FOLD_COUNT:
            raise BadRequest(
                f"too few samples: the grid search needs a class with {_FOLD_COUNT}, "
                f"and the largest has {largest_class_size}"
            )
        estimator, grid = create_search_space([block.shape[1] for block in blocks], len(labels))
        folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=0)
        search = GridSearchCV(estimator, grid, cv=folds, refit=False, error_score="raise")
        # scikit-learn warns about each class that has fewer samples than there are folds.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.best_params = search.fit(np.hstack(blocks), labels).best_params_
        self.estimator = estimator.set_params(**self.best_params)

    def refit(self) -> None:
        self.estimator.fit(*self._concatenate_batches())

    def __call__(self, queries: FloatArray) -> FloatArray:
        one_hot: FloatArray = np.eye(len(self.estimator.classes_))[self.estimator.predict(queries)]
        return one_hot

    @property
    def size(self) -> int:
        return len(pickle.dumps(self.estimator))  # The pickle is measured, never stored.
