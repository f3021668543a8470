"""`BaselineClassifier` as an MLServer model. MLServer imports it in its own virtual environment."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput

from benchmarks.baseline_pipeline import BaselineClassifier, decode_image

_WORKER_COUNT = 8
"""One for each client of the throughput measurement."""


class BaselineModel(MLModel):  # type: ignore[misc]
    """A model whose `parameters.extra` are the arguments of `BaselineClassifier`."""

    async def load(self) -> bool:
        self._classifier = BaselineClassifier(**self.settings.parameters.extra)
        self._pool = ThreadPoolExecutor(_WORKER_COUNT)
        return True

    async def predict(self, payload: Any) -> Any:
        """Return the first image's label. A second input, of labels, first refits the gallery."""
        images, *label_inputs = (list(tensor.data) for tensor in payload.inputs)
        if label_inputs:
            self._classifier.fit_gallery([label.decode() for label in label_inputs[0]], images)
        loop = asyncio.get_running_loop()
        (label,) = await loop.run_in_executor(
            self._pool, lambda: self._classifier.predict_labels([decode_image(images[0])])
        )
        output = ResponseOutput(name="label", shape=[1], datatype="BYTES", data=[label.encode()])
        return InferenceResponse(model_name=self.name, outputs=[output])
