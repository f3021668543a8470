"""Writes the embeddings of the detector's text queries, which ship with the device's package.

Run `python -m plateful_trainer.export.detector_queries` after editing `detection/queries.py`.
"""

import safetensors.numpy
import torch
import transformers

from plateful.detection import queries
from plateful.inference.weights import OWLVIT

_PROMPT_TEMPLATES = "{}", "a photo of a {}"
_TOKEN_COUNT = 16
"""The length of OWL-ViT's text input."""


def write_query_embeddings() -> None:
    """Embed each query as the mean over the prompt templates, with OWL-ViT's text encoder."""
    texts = queries.ITEM_QUERIES + queries.NON_ITEM_QUERIES
    model = transformers.OwlViTForObjectDetection.from_pretrained(OWLVIT.repository).owlvit.eval()
    tokens = transformers.AutoTokenizer.from_pretrained(OWLVIT.repository)(
        [template.format(text) for text in texts for template in _PROMPT_TEMPLATES],
        padding="max_length",
        max_length=_TOKEN_COUNT,
        return_tensors="pt",
    )
    normalize = torch.nn.functional.normalize
    with torch.no_grad():
        prompts = normalize(model.text_projection(model.text_model(**tokens).pooler_output))
    embeddings = normalize(prompts.unflatten(0, (len(texts), -1)).sum(dim=1)).half().numpy()
    safetensors.numpy.save_file(dict(zip(texts, embeddings, strict=True)), queries.EMBEDDINGS_PATH)


if __name__ == "__main__":
    write_query_embeddings()
