"""Tiny PyTorch backbones with random weights."""

import os
import signal
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import timm
import torch
from timm.models.densenet import DenseNet as TimmDenseNet

from plateful.inference.densenet import IMAGENET_MEAN, IMAGENET_STD
from plateful_trainer.cli import main
from plateful_trainer.models.backbones import DenseNet
from plateful_trainer.training import finetune, teacher
from support.random_densenet import BLOCK_LAYER_COUNTS, create_random_weights


def create_tiny_densenet(size=224):
    """Return the frozen network of `create_random_weights`."""
    model = TimmDenseNet(block_config=BLOCK_LAYER_COUNTS["tiny"], num_classes=0)
    weights = {name: torch.from_numpy(array) for name, array in create_random_weights().items()}
    model.load_state_dict(weights, strict=False)
    return DenseNet(model, IMAGENET_MEAN, IMAGENET_STD, size).eval().requires_grad_(False)


@contextmanager
def use_tiny_backbones():
    """Make every timm model a tiny DenseNet, and the teacher too."""
    create_model = partial(timm.create_model, block_config=BLOCK_LAYER_COUNTS["tiny"])
    with (
        patch.object(timm, "create_model", create_model),
        patch.object(teacher, "load_network", lambda _: create_tiny_densenet()),
    ):
        yield


def _kill_after_first_epoch(message):
    if message.startswith("Epoch 1 of"):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":  # `plateful-train` with tiny backbones.
    if os.environ.get("KILL_AFTER_FIRST_EPOCH"):
        finetune.log_message = _kill_after_first_epoch
    with use_tiny_backbones():
        main()
