"""The fine-tuning loop, with validation and checkpoints."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plateful.domain.arrays import FloatArray, IntArray
from plateful.errors import EngineFailed
from plateful.system.files import write_file_atomically
from plateful_trainer.datasets.records import Dataset, ImageSet
from plateful_trainer.models.backbones import Network
from plateful_trainer.reporting.progress import log_message, track_progress
from plateful_trainer.training.batches import Batch, InferenceBatches, TrainingBatches, load_batches
from plateful_trainer.training.cache_keys import compute_checkpoint_key, compute_images_key
from plateful_trainer.training.config import TrainingConfig, compute_learning_rate_scale
from plateful_trainer.training.cuda_graph import GraphedFunction
from plateful_trainer.training.device_batches import load_training_batches
from plateful_trainer.training.fast_paths import enable_fused_blocks
from plateful_trainer.training.runtime import Runtime
from plateful_trainer.training.student import Student, compute_loss
from plateful_trainer.training.teacher import load_teacher_embeddings

_HEAD_LEARNING_RATE = 6e-4
_BACKBONE_WARMUP_FRACTION, _HEAD_WARMUP_FRACTION = 0.12, 0.01
"""The heads warm up first, so that untrained heads do not distort the pretrained features."""
_MAX_VALIDATION_IMAGES = 3000
_CHECKPOINT_INTERVAL_SECONDS = 120


@dataclass(frozen=True)
class TrainingResult:
    """The settings that a run used, and the validation metrics of the epoch that it kept."""

    config: TrainingConfig
    metrics: dict[str, float]
    """Empty on every rank but 0."""


class Trainer:
    """The student, optimizer and batches of one run.

    It uses AdamW (Loshchilov and Hutter, ICLR 2019) with PyTorch's default weight decay, and a
    linear warmup multiplied by a cosine decay.
    """

    def __init__(
        self,
        network: Network,
        class_count: int,
        images: ImageSet,
        teacher_embeddings: FloatArray,
        config: TrainingConfig,
        runtime: Runtime,
    ) -> None:
        torch.manual_seed(config.seed)
        self.runtime, self.labels = runtime, torch.tensor(images.labels, device=runtime.device)
        # Targets are centered, because the component common to all images carries no information.
        centered = teacher_embeddings - teacher_embeddings.mean(axis=0)
        self.targets = torch.from_numpy(centered).to(runtime.device)
        self.student = Student(
            network, class_count, teacher_embeddings.shape[1], config.train_all_layers
        )
        self.student.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batches = TrainingBatches(
            images.paths,
            config.augmentation,
            config.compute_image_sizes(network.preprocessing.size),
            config.batch_size,
            config.seed,
            runtime.rank,
            runtime.world_size,
        )
        head_scale = compute_learning_rate_scale(config.batch_size * runtime.world_size)
        self.schedules = [
            (config.learning_rate, _BACKBONE_WARMUP_FRACTION),
            (_HEAD_LEARNING_RATE * head_scale, _HEAD_WARMUP_FRACTION),
        ]
        parameter_groups = [
            {"params": [parameter for parameter in module.parameters() if parameter.requires_grad]}
            for module in (network, self.student.heads)
        ]
        self.optimizer = torch.optim.AdamW(parameter_groups, fused=True)
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, enabled=runtime.precision == torch.float16
        )
        enable_fused_blocks(network, runtime)
        self._graph = GraphedFunction(self.compute_gradients) if runtime.gpu_bytes else None

    def train_batch(self, step: int, batch: Batch) -> None:
        """Run optimization step number `step` on `batch`."""
        progress = (step + 1) / (len(self.batches) + 1)
        for group, (rate, warmup) in zip(self.optimizer.param_groups, self.schedules, strict=True):
            group["lr"] = rate * min(progress / warmup, 1) * (1 + math.cos(math.pi * progress)) / 2
        gradients = (self._graph or self.compute_gradients)(*batch)
        self.runtime.average_tensors(gradients)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def compute_gradients(self, pixels: Tensor, indices: Tensor) -> list[Tensor]:
        """Set and return the trainable parameters' gradients of the loss on one batch."""
        self.optimizer.zero_grad()
        with self.runtime.autocast():
            logits, embeddings = self.student(pixels)
        loss = compute_loss(logits, embeddings, self.labels[indices], self.targets[indices])
        self.scaler.scale(loss).backward()
        return [p.grad for p in self.student.parameters() if p.grad is not None]

    def validate(self, batches: Sequence[Batch], expected_labels: IntArray) -> tuple[float, float]:
        """Return the cross-entropy and the top-1 accuracy on `batches`."""
        self.student.centre.eval()
        with torch.no_grad(), self.runtime.autocast():
            logits = torch.cat([self.student(pixels)[0] for pixels, _ in batches]).cpu()
        self.student.centre.train()
        labels = torch.from_numpy(expected_labels)
        is_correct = logits.argmax(dim=1) == labels
        return nn.functional.cross_entropy(logits, labels).item(), is_correct.float().mean().item()

    @property
    def components(self) -> dict[str, Any]:
        """The objects whose state dicts a checkpoint stores, by their key in it."""
        return {"student": self.student, "optimizer": self.optimizer, "scaler": self.scaler}


def finetune_network(
    network: Network,
    dataset: Dataset,
    config: TrainingConfig,
    runtime: Runtime,
    work_directory: Path,
) -> TrainingResult:
    """Train `network` in place, keeping the epoch with the lowest validation loss.

    Training resumes from a matching checkpoint in `work_directory`.
    """
    images = dataset.train + dataset.unlabelled
    images_key = compute_images_key(images.paths)
    config = runtime.broadcast_object(
        config.fit_to_hardware(len(images), runtime.gpu_bytes, runtime.world_size)
    )
    teacher_embeddings: FloatArray = np.zeros((len(images), 0), np.float32)
    if config.distill:
        cache_path = work_directory / f"{images_key}.teacher"
        with runtime.run_local_main_first():
            teacher_embeddings = load_teacher_embeddings(images.paths, cache_path, runtime)
    checkpoint_key = compute_checkpoint_key(images_key, images, config, runtime.world_size, network)
    checkpoint_path = work_directory / f"{checkpoint_key}.checkpoint"
    trainer = Trainer(network, len(dataset.classes), images, teacher_embeddings, config, runtime)
    state = _restore_checkpoint(trainer, checkpoint_path)
    log_message(
        f"Training on {runtime.world_size} x {runtime.device.type} in {runtime.precision}, with "
        f"a batch size of {config.batch_size} and a learning rate of {config.learning_rate:.2g}"
    )

    validation = dataset.validation.sample_balanced(_MAX_VALIDATION_IMAGES)
    batches = InferenceBatches(validation.paths, network.preprocessing, config.batch_size)
    validation_batches = list(load_batches(batches, runtime.device))
    next_checkpoint_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
    loader = load_training_batches(trainer.batches, runtime, state["step"])
    for batch in track_progress(loader, len(trainer.batches), "Training", state["step"]):
        trainer.train_batch(state["step"], batch)
        state["step"] += 1
        epoch, step_in_epoch = divmod(state["step"], trainer.batches.steps_per_epoch)
        is_epoch_end = step_in_epoch == 0
        is_checkpoint_due = is_epoch_end or time.monotonic() >= next_checkpoint_time
        if not (runtime.is_main_process and is_checkpoint_due):
            continue
        if is_epoch_end:
            loss, top1 = trainer.validate(validation_batches, validation.labels)
            if loss < state["metrics"].get("validation_loss", math.inf):
                weights = {k: v.detach().cpu().clone() for k, v in network.state_dict().items()}
                metrics = {"epoch": epoch, "validation_loss": loss, "validation_top1": top1}
                state |= {"best": weights, "metrics": metrics}
        with write_file_atomically(checkpoint_path) as file:
            torch.save(state | {k: v.state_dict() for k, v in trainer.components.items()}, file)
        next_checkpoint_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
        if is_epoch_end:
            log_message(
                f"Epoch {epoch} of {config.epochs}: validation top-1 {top1:.1%}, loss {loss:.3f}"
            )
    if runtime.is_main_process:
        if "best" not in state:
            raise EngineFailed(
                f"training diverged with --learning-rate {config.learning_rate:g}; try a lower one"
            )
        log_message(f"Keeping epoch {state['metrics']['epoch']}")
        network.load_state_dict(state["best"])
    return TrainingResult(config, state["metrics"])


def _restore_checkpoint(trainer: Trainer, path: Path) -> dict[str, Any]:
    """Load rank 0's checkpoint into `trainer`; return the loop state, initial if there is none."""
    exists = trainer.runtime.is_main_process and path.exists()
    checkpoint: dict[str, Any] | None = trainer.runtime.broadcast_object(
        torch.load(path, "cpu", weights_only=True) if exists else None
    )
    if not checkpoint:
        return {"step": 0, "metrics": {}}
    for key, component in trainer.components.items():
        component.load_state_dict(checkpoint.pop(key))
    log_message(f"Resuming after step {checkpoint['step']} of {len(trainer.batches)}")
    return checkpoint
