"""Fits the detection head: linear models on the frozen detector network's features.

| Channels   | Model                      | Input                        |
| ---------- | -------------------------- | ---------------------------- |
| Objectness | logistic regression        | a cell                       |
| Box        | ridge regression           | a cell that matches an item  |
| Region     | ridge regression, one-hot  | the cells pooled over a box  |

The objectness is added to the prior's log-odds, and each model is regularized towards zero. So the
head starts at the prior, and departs from it as far as the trays justify.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.optimize

from plateful.detection import prior
from plateful.detection.candidates import (
    BOX_CHANNELS,
    OBJECTNESS_CHANNEL,
    REGION_CHANNELS,
)
from plateful.detection.training_cells import TrainingCells
from plateful.domain.arrays import FloatArray, compute_sigmoid

TrainingExample = tuple[TrainingCells, Sequence[int]]
"""An image's cells, and each box's class channel or -1. An image of background has no boxes."""

# Chosen by cross-validation on the `teach` images of the benchmarks' tray data sets.
_OBJECTNESS_PENALTY, _BOX_PENALTY, _REGION_PENALTY = 0.15, 5.0, 0.15
_PRIOR_FEATURE_SCALE = 0.2
_MAX_ITERATIONS = 60


def fit_head(examples: Sequence[TrainingExample], class_count: int) -> FloatArray:
    """Return the weights that `compute_candidates` applies."""

    def stack_field(name: str) -> FloatArray:
        return np.concatenate([getattr(cells, name) for cells, _ in examples])

    labels, prior_features = stack_field("labels"), stack_field("prior_features")
    inputs, mean, scale = _build_inputs([cells for cells, _ in examples], len(labels))
    weights = np.zeros((inputs.shape[1], BOX_CHANNELS.stop + 1 + class_count), np.float32)
    if labels.any():  # Negatives alone would lower the score of everything.
        weights[:, OBJECTNESS_CHANNEL] = _fit_logistic_regression(
            inputs, labels, stack_field("label_weights"), prior_features @ prior.PRIOR_WEIGHTS
        )
        root_weights = np.sqrt(stack_field("offset_weights"))[:, None]
        rows = root_weights[:, 0] > 0
        weights[:, BOX_CHANNELS] = _fit_ridge_regression(
            inputs[rows] * root_weights[rows],
            (stack_field("box_offsets") * root_weights)[rows],
            _BOX_PENALTY,
        )
    weights[:-1] *= scale[:, None]
    weights[-1] -= mean @ weights[:-1]

    regions = stack_field("region_features").astype(np.float32)
    channels = np.concatenate(
        [np.add(c, 1) if len(c) else np.full(len(x.region_features), -1) for x, c in examples]
    )
    if len(regions):
        # Channel 0 here is a box with no class channel, which is an example of none.
        targets = channels[:, None] == np.r_[-1, 1 : class_count + 1]
        width = regions.shape[1]
        region_weights = scale[:width, None] * _fit_ridge_regression(
            (regions - mean[:width]) * scale[:width], targets.astype(np.float32), _REGION_PENALTY
        )
        weights[:width, REGION_CHANNELS] = region_weights
        weights[-1, REGION_CHANNELS] = -mean[:width] @ region_weights
    return weights


def _build_inputs(
    images: Sequence[TrainingCells], row_count: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return all cells' standardized features with a constant, and the mean and scale used."""
    width, start = images[0].quantized_features.shape[1], 0
    inputs = np.ones((row_count, width + len(prior.PRIOR_WEIGHTS) + 1), np.float32)
    features = inputs[:, :-1]  # All steps work in place, as this is the fit's peak memory.
    for cells in images:
        features[start : start + len(cells.labels)] = np.c_[cells.features, cells.prior_features]
        start += len(cells.labels)
    mean = features.mean(axis=0)
    mean[width:] = 0
    features -= mean
    variances = np.einsum("ij,ij->j", features, features) / row_count
    scale = 1 / np.sqrt(width * np.maximum(variances, 1e-8))
    scale[width:] = _PRIOR_FEATURE_SCALE
    features *= scale
    return inputs, mean, scale


def _fit_logistic_regression(
    inputs: FloatArray, labels: FloatArray, sample_weights: FloatArray, offsets: FloatArray
) -> FloatArray:
    def compute_loss(weights: FloatArray) -> tuple[float, FloatArray]:
        logits = (inputs @ weights.astype(np.float32)).astype(np.float64) + offsets
        loss = sample_weights @ (np.logaddexp(0, logits) - labels * logits)
        residuals = (sample_weights * (compute_sigmoid(logits) - labels)).astype(np.float32)
        penalty_gradient = _OBJECTNESS_PENALTY * weights
        return float(loss + penalty_gradient @ weights / 2), residuals @ inputs + penalty_gradient

    start, options = np.zeros(inputs.shape[1]), {"maxiter": _MAX_ITERATIONS}
    result = scipy.optimize.minimize(
        compute_loss, start, method="L-BFGS-B", jac=True, options=options
    )
    return np.asarray(result.x)


def _fit_ridge_regression(inputs: FloatArray, targets: FloatArray, penalty: float) -> FloatArray:
    """Return the weights, from the dual form if there are fewer rows than columns."""
    is_dual = inputs.shape[0] < inputs.shape[1]
    gram = (inputs @ inputs.T if is_dual else inputs.T @ inputs).astype(np.float64)
    gram[np.diag_indices_from(gram)] += penalty
    solution = scipy.linalg.solve(gram, targets if is_dual else inputs.T @ targets, assume_a="pos")
    return np.asarray(inputs.T @ solution if is_dual else solution, np.float32)
