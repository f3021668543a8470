"""Replay of a function's kernels as a CUDA graph, which removes their launch overhead."""

from collections.abc import Callable

import torch
from torch import Tensor

from plateful_trainer.training.fast_paths import check_tensors, try_fast_path

_WARMUP_CALL_COUNT = 2
"""Calls before a capture, in which Triton compiles and cuDNN selects its algorithms."""


class GraphedFunction:
    """A function of CUDA tensors that is captured again whenever their shapes change.

    `function` must overwrite its results, not accumulate them, as the warmup repeats it. Once a
    capture fails, or its replay differs from the warmup, `function` is called directly.
    """

    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        self._function, self._is_enabled = function, True
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self._is_enabled and [x.shape for x in inputs] != [x.shape for x in self._inputs]:
            self._is_enabled = try_fast_path("CUDA graphs", lambda: self._capture_graph(inputs))
            if not self._is_enabled:
                self._release_graph()
        return self._replay_graph(inputs) if self._is_enabled else self._function(*inputs)

    def _replay_graph(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        assert self._graph
        for static_input, x in zip(self._inputs, inputs, strict=True):
            static_input.copy_(x)
        self._graph.replay()
        return self._outputs

    def _release_graph(self) -> None:
        torch.cuda.synchronize()
        self._graph, self._inputs, self._outputs = None, [], []
        torch.cuda.empty_cache()

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> None:
        static_inputs = [torch.zeros_like(x) for x in inputs]
        self._release_graph()
        self._graph, self._inputs = torch.cuda.CUDAGraph(), static_inputs
        # This outer context restores the stream, which `graph` does not after a failed capture.
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(_WARMUP_CALL_COUNT):
                expected = self._function(*inputs)
            # "thread_local" lets a data loader's thread pin memory during the capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        check_tensors(self._replay_graph(inputs), expected)
        torch.cuda.synchronize()  # `expected` belongs to `stream`, and is freed on return.
