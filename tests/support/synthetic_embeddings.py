"""Synthetic embeddings for tests of the learners and the classifier."""

import numpy as np

from plateful.domain.arrays import l2_normalize
from plateful.learning.fitting import fit_model
from plateful.learning.gallery import build_gallery
from plateful.learning.settings import LearnerSettings
from plateful.learning.vocabulary import find_embedding, load_vocabulary_embeddings


def generate_clusters(class_sizes, seed=0, separation=0.2, embedding_size=120, noise=0.2):
    """Return embeddings and labels of Gaussian classes around one direction, like a network's.

    `seed` changes the samples, but not the class means.
    """
    offsets = np.random.default_rng(7).standard_normal((len(class_sizes), embedding_size))
    means = 1 + separation * offsets
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    residuals = noise * np.random.default_rng(seed).standard_normal((len(labels), embedding_size))
    return l2_normalize((means[labels] + residuals).astype(np.float32)), labels


def fit_classifier(embeddings, labels, **settings):
    """Return the classifier of the samples, fitted with `LearnerSettings(**settings)`."""
    return fit_model(build_gallery(embeddings, labels), LearnerSettings(**settings)).model


def predict_classes(classifier, embeddings, **options):
    """Return arrays of each embedding's top-1 class, its confidence and whether it is accepted."""
    predictions = [classifier.predict_class(embedding, **options) for embedding in embeddings]
    return (
        np.array([prediction.ranking[0] for prediction in predictions]),
        np.array([prediction.confidences[0] for prediction in predictions]),
        np.array([prediction.unknown_reason is None for prediction in predictions]),
    )


ACCURATE_SETTINGS = LearnerSettings(spread=0.09, text_aligned_columns=(400, 1168))


def generate_dishes(entries, count, seed=0):
    """Return embeddings and labels like the accurate model's, `count` for each vocabulary entry.

    An embedding has 400 appearance features, and then the entry's text embedding with noise.
    """
    labels, rng = np.repeat(np.arange(len(entries)), count), np.random.default_rng(seed)
    means = np.array(
        [np.random.default_rng(list(e.encode())).standard_normal(400) for e in entries]
    )
    appearance = 1 + 0.5 * means[labels] + 0.5 * rng.standard_normal((len(labels), 400))
    texts = np.array([find_embedding(entry) for entry in entries])[labels]
    # As with real images, the cosine with the right text is only about 0.13, and 0.03 with others.
    text_mean, modality_gap = (
        load_vocabulary_embeddings().mean(axis=0),
        0.03 * (-1) ** np.arange(768),
    )
    pooled = (
        0.45 * texts - 0.4 * text_mean + modality_gap + 0.008 * rng.standard_normal(texts.shape)
    )
    parts = l2_normalize(appearance), l2_normalize(pooled)
    return l2_normalize(np.hstack(parts).astype(np.float32)), labels
