"""The keys that name a run's teacher cache and checkpoint in its work directory.

They depend on the images' content and order, and on no path.
"""

import hashlib
from pathlib import Path

from plateful.system.files import compute_file_sha256
from plateful_trainer.datasets.records import ImageSet
from plateful_trainer.models.backbones import Network
from plateful_trainer.reporting.progress import map_in_parallel
from plateful_trainer.training.config import TrainingConfig


def compute_images_key(paths: list[Path]) -> str:
    """Return the key of the files at `paths`, which also names their teacher embeddings."""
    return _hash_values(*map_in_parallel(compute_file_sha256, paths, "Hashing images"))


def compute_checkpoint_key(
    images_key: str, images: ImageSet, config: TrainingConfig, world_size: int, network: Network
) -> str:
    """Return the key of a run that starts from the current weights of `network`."""
    checksums = [float(tensor.double().sum()) for tensor in network.state_dict().values()]
    widths = network.compute_block_widths()
    return _hash_values(images_key, images.labels.tolist(), config, world_size, checksums, widths)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]
