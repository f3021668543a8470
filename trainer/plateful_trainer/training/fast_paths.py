"""Start-up checks of the GPU's fast paths, each against the plain code that it replaces."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plateful_trainer.models.backbones import DenseNet, Network, supports_triton
from plateful_trainer.reporting.progress import log_message
from plateful_trainer.training.runtime import Runtime

_RELATIVE_TOLERANCE = 0.05
"""Of each tensor's norm. A heuristic, above the noise of nondeterministic 16-bit sums."""
_MAX_ROUNDING_ERROR_RATIO = 3
"""The fused blocks' error over the plain blocks', both against float32. A heuristic."""
_CHECK_IMAGE_COUNT = 3


def try_fast_path(name: str, start_and_check: Callable[[], None]) -> bool:
    """Call `start_and_check`; if it raises, log a warning about `name` and return False."""
    try:
        start_and_check()
    except Exception as error:  # Triton, its C compiler and CUDA raise unrelated types.
        log_message(f"Warning: continuing without {name}, at a lower speed: {error!r}")
        return False
    return True


def check_tensors(
    actual: Sequence[Tensor], expected: Sequence[Tensor], rounded: Sequence[Tensor] | None = None
) -> None:
    """Raise `ArithmeticError` unless `actual` is close to each finite tensor of `expected`.

    `rounded` is `expected` in the precision of `actual`, and widens the tolerance by its error.
    """
    for index, (a, e, r) in enumerate(zip(actual, expected, rounded or expected, strict=True)):
        error, rounding_error, norm = (x.double().norm().item() for x in (a - e, r - e, e))
        tolerance = _RELATIVE_TOLERANCE * norm + _MAX_ROUNDING_ERROR_RATIO * rounding_error
        # Gradients overflow in float16 until the loss scale has adapted.
        if e.isfinite().all() and not error <= tolerance:
            raise ArithmeticError(
                f"tensor {index} has an error of {error:.3g}; expected at most {tolerance:.3g}"
            )


def enable_fused_blocks(network: Network, runtime: Runtime) -> None:
    """Make a DenseNet use fused blocks, if they reproduce its plain features and gradients."""
    if not isinstance(network, DenseNet):
        return
    network.use_fused_blocks = False
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    trains_norms = any(parameter.ndim == 1 for parameter in parameters)
    if trains_norms or not supports_triton(runtime.device):
        return
    side = network.preprocessing.size
    shape, generator = (_CHECK_IMAGE_COUNT, side, side, 3), torch.Generator().manual_seed(0)
    pixels = torch.randint(256, shape, generator=generator).byte().to(runtime.device)

    # The training loss would check nothing: its first gradients are zero without distillation.
    def compute_tensors(precision: torch.dtype) -> list[Tensor]:
        with Runtime(runtime.device, precision).autocast():
            blocks = [block.float() for block in network.extract_blocks(pixels)]
        gradients = torch.autograd.grad(torch.cat(blocks, dim=1).sum(), parameters)
        return [*(block.detach() for block in blocks), *gradients]

    def check_fused_blocks() -> None:
        expected, rounded = compute_tensors(torch.float32), compute_tensors(runtime.precision)
        network.use_fused_blocks = True
        check_tensors(compute_tensors(runtime.precision), expected, rounded)

    # Tuning cuDNN for these shapes would take longer than the check.
    was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    network.use_fused_blocks = try_fast_path("fused dense blocks", check_fused_blocks)
    torch.backends.cudnn.benchmark = was_tuning
