"""The distillation targets: SigLIP 2's embedding of each training image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from plateful.domain.arrays import FloatArray
from plateful.system.files import write_file_atomically
from plateful_trainer.models.backbones import load_network
from plateful_trainer.reporting.progress import track_progress
from plateful_trainer.training.batches import InferenceBatches, load_batches
from plateful_trainer.training.runtime import Runtime


def load_teacher_embeddings(
    paths: Sequence[Path], cache_path: Path, runtime: Runtime
) -> FloatArray:
    """Return one embedding per path, memory-mapped from `cache_path` and computed if missing."""
    if not cache_path.exists():
        teacher = load_network("siglip2").to(runtime.device)
        batch_size = 8 if runtime.device.type == "cpu" else 64
        batches = InferenceBatches(paths, teacher.preprocessing, batch_size)
        with write_file_atomically(cache_path) as file, torch.no_grad(), runtime.autocast():
            loader = load_batches(batches, runtime.device)
            for pixels, _ in track_progress(loader, len(batches), "Teacher"):
                pooled = teacher.extract_blocks(pixels)[0].float()
                file.write(torch.nn.functional.normalize(pooled).cpu().numpy().tobytes())
    return np.memmap(cache_path, np.float32, "r").reshape(len(paths), -1)
