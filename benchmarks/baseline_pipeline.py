"""The classifier that the peer servers run: Pillow, ONNX Runtime and nearest neighbour."""

import io
import os
import threading

# Both libraries read these at import.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from plateful.domain.arrays import FloatArray, l2_normalize

# The standard ImageNet preprocessing: resize to 256 pixels, and crop the central 224.
_RESIZED_SIZE, _CROP_BOX = (256, 256), (16, 16, 240, 240)


def open_session(graph_path: str, thread_count: int) -> onnxruntime.InferenceSession:
    """Return a session of `thread_count` threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Sessions run in turn, so the spinning threads of one would slow down the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph_path, options)


def decode_image(data: bytes) -> Image.Image:
    """Return the upright RGB image, at its full size."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


class BaselineClassifier:
    """A nearest-neighbour classifier on the concatenated embeddings of ONNX graphs.

    Each inference uses `thread_count` threads; as many run concurrently as fit on the cores.
    """

    def __init__(self, graph_paths: list[str], thread_count: int) -> None:
        self._sessions = [open_session(path, thread_count) for path in graph_paths]
        self._inference_slots = threading.Semaphore((os.cpu_count() or 1) // thread_count)
        self._labels: list[str] = []
        self._gallery: FloatArray = np.zeros(0)

    def _embed_images(self, images: list[Image.Image]) -> FloatArray:
        fitted = (ImageOps.fit(image, _RESIZED_SIZE, Image.Resampling.BICUBIC) for image in images)
        inputs = {"pixels": np.stack([np.asarray(image.crop(_CROP_BOX)) for image in fitted])}
        with self._inference_slots:
            features = [session.run(["features"], inputs)[0] for session in self._sessions]
        return np.hstack(list(map(l2_normalize, features)))

    def fit_gallery(self, labels: list[str], images: list[bytes]) -> None:
        """Replace the gallery with the embeddings of `images`."""
        self._labels = labels
        self._gallery = np.vstack([self._embed_images([decode_image(data)]) for data in images])

    def predict_labels(self, images: list[Image.Image]) -> list[str]:
        """Return the label of each image's most similar gallery embedding."""
        similarities = self._embed_images(images) @ self._gallery.T
        return [self._labels[index] for index in similarities.argmax(axis=1)]
