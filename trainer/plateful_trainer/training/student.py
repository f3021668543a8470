"""The student of knowledge distillation (Hinton, Vinyals and Dean, 2015), and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from plateful_trainer.datasets.records import UNLABELLED
from plateful_trainer.models.backbones import Network

_DISTILLATION_WEIGHT = 4.0
"""The weight of the cosine loss relative to the cross-entropy."""
_LABEL_SMOOTHING = 0.1
"""From Szegedy et al. (CVPR 2016)."""


class Student(nn.Module):
    """A backbone with a classification head and a distillation head, which are not exported.

    The backbone's batch norm statistics stay frozen, so training tolerates small batches. The
    submodule names `network`, `centre` and `heads` are keys in checkpoints.
    """

    def __init__(
        self, network: Network, class_count: int, teacher_width: int, train_all_layers: bool
    ) -> None:
        super().__init__()
        self.network, self.class_count = network, class_count
        parameters = network.parameters() if train_all_layers else network.get_upper_parameters()
        for parameter in parameters:
            parameter.requires_grad_(parameter.ndim > 1 or train_all_layers)
        feature_count = sum(network.compute_block_widths())
        # The large epsilon keeps near-constant features from being scaled to unit variance.
        self.centre = nn.BatchNorm1d(feature_count, eps=0.02, affine=False)
        self.heads = nn.Linear(feature_count, class_count + teacher_width)
        with torch.no_grad():
            self.heads.weight[:class_count] = 0
            self.heads.weight[class_count:] *= 0.1
            self.heads.bias.zero_()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and the predicted teacher embeddings."""
        blocks = self.network.extract_blocks(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            # Power and per-block normalization as in `Bundle.embed`, which a device applies.
            powered = ((block.float() + 1e-4) ** self.network.power for block in blocks)
            features = torch.cat([functional.rms_norm(x, x.shape[1:]) for x in powered], dim=1)
            output = self.heads(self.centre(features))
        return output[:, : self.class_count], output[:, self.class_count :]


def compute_loss(
    logits: Tensor, predicted_embeddings: Tensor, labels: Tensor, teacher_embeddings: Tensor
) -> Tensor:
    """Return the batch mean of the cross-entropy plus the weighted cosine distillation loss."""
    loss = functional.cross_entropy(
        logits, labels, ignore_index=UNLABELLED, reduction="sum", label_smoothing=_LABEL_SMOOTHING
    )
    if teacher_embeddings.shape[1]:
        similarities = functional.cosine_similarity(predicted_embeddings, teacher_embeddings)
        loss = loss + _DISTILLATION_WEIGHT * (1 - similarities).sum()
    return loss / len(labels)
