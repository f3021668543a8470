"""Detection of mislabelled samples, by the leave-one-out predictions of ridge regression.

With fewer samples than features, the learnt metric fits every label. One wrong label then removes
the direction that separates two classes, so it must be excluded before the fit. Leave-one-out
predictions have a closed form (Rifkin and Lippert, "Notes on Regularized Least Squares", 2007).
"""

import numpy as np

from plateful.domain.arrays import BoolArray, FloatArray, IntArray
from plateful.learning.cholesky import factorize_in_place, invert_factor_in_place

_RIDGE_RATIO, _MIN_RIDGE = 0.1, 1e-3
"""The ridge, as a fraction of the within-class variance, and its floor for identical samples."""
_MIN_MARGIN = 0.35
"""The lead of another class over a sample's label, with one-hot targets, that makes it suspect.

On grocery's training images, five a class, it detects most wrong labels and under 1% of others.
"""
_CLASS_MARGIN_OFFSET = 0.2
"""A class whose mean margin is above minus this needs a margin that much higher. A heuristic."""


def detect_label_noise(gram: FloatArray, labels: IntArray) -> BoolArray:
    """Return a mask of the samples that the others contradict, given their Gram matrix.

    The most contradicted sample is removed first, and the rest are then evaluated without it. So of
    one image under two labels, only the copy with the less plausible label is suspected. Fewer than
    half of a class are, because the correct part would otherwise be unidentifiable.
    """
    _, labels, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rows, is_noisy = np.arange(len(labels)), np.zeros(len(labels), bool)
    quotas = (class_sizes - 1) // 2
    if len(quotas) < 2 or not quotas.any():
        return is_noisy
    targets = np.eye(len(quotas), dtype=np.float32)[labels]
    inverse_factor = invert_factor_in_place(factorize_in_place(_build_kernel(gram, labels)))
    coefficients = inverse_factor.T @ (inverse_factor @ targets)
    diagonal = np.einsum("ij,ij->j", inverse_factor, inverse_factor)
    downdates = np.zeros((0, len(labels)), np.float32)
    while len(candidates := rows[~is_noisy & (quotas[labels] > 0)]):
        predictions = targets[candidates] - coefficients[candidates] / diagonal[candidates, None]
        is_label, candidate_labels = targets[candidates] > 0, labels[candidates]
        margins = np.where(is_label, -np.inf, predictions).max(axis=1) - predictions[is_label]
        # Regression favours large classes, so all samples of a small one may have high margins.
        mean_margins = np.bincount(candidate_labels, margins, len(quotas)) / class_sizes
        margins -= np.maximum(mean_margins + _CLASS_MARGIN_OFFSET, 0)[candidate_labels]
        if margins.max() < _MIN_MARGIN:
            break
        row = candidates[margins.argmax()]
        is_noisy[row] = True
        quotas[labels[row]] -= 1
        # Removing a sample is a rank-one downdate of the kernel's inverse.
        column = inverse_factor[row:, row] @ inverse_factor[row:] - downdates[:, row] @ downdates
        coefficients -= np.outer(column / column[row], coefficients[row])
        diagonal -= column**2 / column[row]
        downdates = np.vstack([downdates, column / np.sqrt(column[row])])
    return is_noisy


def _build_kernel(gram: FloatArray, labels: IntArray) -> FloatArray:
    """Return the centred Gram matrix, with a constant for the intercept and with the ridge."""
    is_same_class = labels[:, None] == labels
    own_class_products = gram.mean(axis=1, where=is_same_class)
    variance = (np.trace(gram) - own_class_products.sum()) / (len(labels) - labels.max() - 1)
    row_means = gram.mean(axis=1)
    kernel: FloatArray = gram - row_means
    kernel += (gram.diagonal().mean() - row_means)[:, None]
    kernel[np.diag_indices_from(kernel)] += max(_RIDGE_RATIO * variance, _MIN_RIDGE)
    return kernel
