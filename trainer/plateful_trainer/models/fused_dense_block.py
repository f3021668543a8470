"""A dense block with frozen batch normalization, for a GPU, where memory bandwidth limits it.

All layers write into one feature matrix and add into one gradient matrix, so nothing is
concatenated (Pleiss et al., 2017). Each normalization and its ReLU are one kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plateful_trainer.models.norm_relu_kernels import apply_norm_relu, backpropagate_norm_relu


def run_fused_dense_block(x: Tensor, layers: Sequence[Any], final_norm: nn.Module) -> Tensor:
    """Return the output of timm's dense `layers`, `final_norm` and ReLU, in the dtype of `x`."""
    kernels = [conv.weight.to(x.dtype) for layer in layers for conv in (layer.conv1, layer.conv2)]
    with torch.autocast(x.device.type, enabled=False):
        output: Tensor = _DenseBlock.apply(x, layers, final_norm, *kernels)
    return output


def _to_matrix(feature_maps: Tensor) -> Tensor:
    return feature_maps.permute(0, 2, 3, 1).flatten(0, 2)


def _to_feature_maps(matrix: Tensor, shape: torch.Size) -> Tensor:
    """Return `matrix` as channels-last NCHW maps with the batch size and sides of `shape`."""
    return matrix.contiguous().view(shape[0], *shape[2:], -1).permute(0, 3, 1, 2)


class _DenseBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, layers: Sequence[Any], final_norm: nn.BatchNorm2d, *kernels: Tensor
    ) -> Tensor:
        width, saved = x.shape[1], list[Tensor]()
        features = x.new_empty(x.numel() // width, final_norm.num_features)
        features[:, :width] = _to_matrix(x)
        for layer, kernel1, kernel2 in zip(layers, kernels[::2], kernels[1::2], strict=True):
            inputs = apply_norm_relu(features[:, :width], layer.norm1)
            bottleneck = apply_norm_relu(inputs @ kernel1.flatten(1).T, layer.norm2)
            outputs = torch.conv2d(_to_feature_maps(bottleneck, x.shape), kernel2, padding=1)
            features[:, width : width + len(kernel2)] = _to_matrix(outputs)
            width += len(kernel2)
            if any(context.needs_input_grad):
                saved += inputs, bottleneck, kernel1, kernel2
        output = _to_feature_maps(apply_norm_relu(features, final_norm), x.shape)
        context.save_for_backward(output, *saved)
        context.layers, context.final_norm = layers, final_norm
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, *saved = context.saved_tensors
        total = backpropagate_norm_relu(
            _to_matrix(gradient), _to_matrix(output), context.final_norm
        )
        kernel_gradients: list[Tensor] = []
        for index, layer in reversed(list(enumerate(context.layers))):
            inputs, bottleneck, kernel1, kernel2 = saved[4 * index : 4 * index + 4]
            width = inputs.shape[1]
            gradient, kernel2_gradient, _ = torch.ops.aten.convolution_backward(
                _to_feature_maps(total[:, width : width + len(kernel2)], output.shape),
                _to_feature_maps(bottleneck, output.shape),
                kernel2,
                bias_sizes=None,
                stride=[1, 1],
                padding=[1, 1],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=1,
                output_mask=[True, True, False],
            )
            gradient = backpropagate_norm_relu(_to_matrix(gradient), bottleneck, layer.norm2)
            kernel_gradients[:0] = (gradient.T @ inputs).view_as(kernel1), kernel2_gradient
            backpropagate_norm_relu(
                gradient @ kernel1.flatten(1), inputs, layer.norm1, total[:, :width]
            )
        return _to_feature_maps(total[:, :width], output.shape), None, None, *kernel_gradients
