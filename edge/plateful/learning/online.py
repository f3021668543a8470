"""Online updates: a fitted classifier learns the samples that were added after its fit.

They follow ABACOC (De Rosa, Orabona and Cesa-Bianchi, ICDM 2015), with the metric and the
calibration held constant. A sample moves the centre of its class, and adds a ball. That ball is in
the space of the embeddings, because the learnt metric has no axis for a new class, and a ball at a
misclassified point of it would capture much of another class.

The result depends only on the fitted classifier and the gallery. No log of updates is needed to
reproduce it after a restart, or to revert one of them.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from plateful.domain.arrays import FloatArray, IntArray, l2_normalize
from plateful.learning.ball_cover import BallCover
from plateful.learning.classifier import Classifier, Predictor
from plateful.learning.fitting import MODEL_CACHE_VERSION
from plateful.learning.gallery import Gallery, dequantize_embeddings
from plateful.learning.online_cover import EXEMPLAR_SPREAD_RATIO, OnlineCover
from plateful.learning.settings import LearnerSettings
from plateful.learning.zero_shot import add_names

_NEW_CLASS_BIAS = 0.1
"""Lets a new class outscore a fitted one that is confident of the same image.

On food10's training images, this gave about the false charge rate of a refit.
"""


@dataclass(frozen=True)
class BaseModel:
    """A classifier that was fitted to the samples of the changes up to `revision`."""

    classifier: Classifier
    revision: int
    cache_key: str
    """The `compute_cache_key` of those samples."""


def find_base_classes(gallery: Gallery, revision: int) -> IntArray:
    """Return the indices in `gallery` of the classes that a `BaseModel` has, in its order."""
    digests = [samples.get_digest(revision) for samples in gallery]
    indices = [index for index, digest in enumerate(digests) if digest]
    return np.array(sorted(indices, key=digests.__getitem__), int)


def select_base_gallery(gallery: Gallery, revision: int) -> Gallery:
    """Return the gallery that a `BaseModel` at `revision` is fitted to."""
    return [
        gallery[index].drop_rows(gallery[index].find_rows_after(revision))
        for index in find_base_classes(gallery, revision)
    ]


def compute_cache_key(gallery: Gallery, revision: int, settings: LearnerSettings) -> str:
    """Return a digest of every input of the `BaseModel` at `revision`."""
    digest = hashlib.sha256(f"{MODEL_CACHE_VERSION} {settings}".encode())
    for index in find_base_classes(gallery, revision):
        samples = gallery[index]
        digest.update(samples.get_digest(revision))
        if settings.variant != "metric":
            digest.update(np.delete(samples.change_ids, samples.find_rows_after(revision)).data)
    return digest.hexdigest()


def count_pending_samples(gallery: Gallery, revision: int) -> int:
    """Return the number of samples that the changes after `revision` added."""
    return sum(len(samples.find_rows_after(revision)) for samples in gallery)


def apply_online_updates(
    base: BaseModel | None, gallery: Gallery, settings: LearnerSettings
) -> Predictor | None:
    """Return the classifier of `gallery`, with its pending samples and its names.

    `base` is None if no class has samples, and the result is None if there is no class.
    """
    sampled_classes = [samples for samples in gallery if len(samples)]
    updated = _add_pending_samples(base, sampled_classes, settings) if base else None
    return add_names(updated, gallery, settings)


def _add_pending_samples(
    base: BaseModel, gallery: Gallery, settings: LearnerSettings
) -> Classifier:
    """Return the classifier of `gallery`: `base.classifier` itself if no sample is pending."""
    fitted = base.classifier
    pending = {
        label: dequantize_embeddings(samples.quantized_embeddings[rows])
        for label, samples in enumerate(gallery)
        if len(rows := samples.find_rows_after(base.revision))
    }
    if not pending:
        return fitted
    class_indices = find_base_classes(gallery, base.revision)
    means = np.zeros((len(gallery), fitted.class_means.shape[1]), np.float32)
    counts = np.zeros(len(gallery), np.float32)
    means[class_indices], counts[class_indices] = fitted.class_means, fitted.class_counts
    for label, embeddings in pending.items():
        counts[label] += len(embeddings)
        means[label] += (embeddings - means[label]).sum(axis=0) / counts[label]

    cover = fitted.cover.base if isinstance(fitted.cover, OnlineCover) else fitted.cover
    if isinstance(cover, BallCover) and cover.projection.size:
        moved = np.flatnonzero(np.isin(class_indices, list(pending)))
        cover = _move_centres(cover, moved, means[class_indices[moved]])
    labels = np.repeat(list(pending), [len(embeddings) for embeddings in pending.values()])
    is_new_class = ~np.isin(labels, class_indices)
    spreads = settings.spread * np.where(is_new_class, 1, EXEMPLAR_SPREAD_RATIO)
    added = BallCover.from_embeddings(
        np.concatenate(list(pending.values())), labels, len(gallery), spreads
    )
    added = replace(added, bias=np.where(is_new_class, added.bias + _NEW_CLASS_BIAS, added.bias))
    if isinstance(fitted.cover, OnlineCover):
        exemplars = fitted.cover.added
        added = replace(exemplars, labels=class_indices[exemplars.labels]).add_balls(added)
    scorer = fitted.vocabulary_scorer
    return replace(
        fitted,
        cover=OnlineCover(cover, class_indices, added),
        class_means=means,
        class_counts=counts,
        vocabulary_scorer=scorer and scorer.add_samples(class_indices, pending, means, counts),
    )


def _move_centres(cover: BallCover, balls: IntArray, means: FloatArray) -> BallCover:
    """Return `cover` with the initial `balls` in the direction of `means`, as AUTO-ADJ has them."""
    centres = cover.centres.copy()
    gains = np.linalg.norm(centres[balls], axis=1, keepdims=True)
    centres[balls] = gains * l2_normalize(cover.project_embeddings(means))
    return replace(cover, centres=centres)
