"""Regenerates the vocabulary's embeddings: `python -m plateful.inference.text_vocabulary`."""

import numpy as np
from tqdm import tqdm

from plateful.inference.text_encoder import TextEncoder
from plateful.inference.weights import SIGLIP_TEXT, SIGLIP_TOKENIZER, fetch_weights
from plateful.learning import vocabulary


def regenerate_embeddings() -> None:
    """Embed every entry with the pinned weights, and replace the package's file."""
    encoder = TextEncoder(fetch_weights(SIGLIP_TEXT), fetch_weights(SIGLIP_TOKENIZER))
    rows = [encoder.compute_embeddings([entry]) for entry in tqdm(vocabulary.load_entries())]
    vocabulary.save_vocabulary_embeddings(np.concatenate(rows))


if __name__ == "__main__":
    regenerate_embeddings()
