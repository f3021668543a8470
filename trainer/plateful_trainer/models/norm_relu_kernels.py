"""Triton kernels for frozen batch normalization followed by ReLU, and for its gradient.

Every tensor is a matrix with one row per pixel and adjacent channels. An input of the forward pass
or an output of the backward pass may be the first columns of a wider matrix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TILE = {"tile_rows": 32, "tile_columns": 128}
"""A heuristic: each thread of 4 warps makes four 16-byte accesses to each 16-bit matrix."""


def apply_norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Return `relu(norm(x))` as a contiguous matrix."""
    output = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    parameters = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps
    _forward_kernel[_get_grid(x)](x, output, *parameters, *x.shape, x.stride(0), **_TILE)
    return output


def backpropagate_norm_relu(
    gradient: Tensor, output: Tensor, norm: nn.BatchNorm2d, total: Tensor | None = None
) -> Tensor:
    """Return the input's gradient, given that of `output`. With `total`, add it there in place."""
    result = torch.empty_like(output) if total is None else total
    _backward_kernel[_get_grid(output)](
        gradient.contiguous(),
        output,
        result,
        norm.weight,
        norm.running_var,
        norm.eps,
        *output.shape,
        result.stride(0),
        accumulate=total is not None,
        **_TILE,
    )
    return result


def _get_grid(x: Tensor) -> tuple[int]:
    return (
        triton.cdiv(len(x), _TILE["tile_rows"]) * triton.cdiv(x.shape[1], _TILE["tile_columns"]),
    )


@triton.jit
def _locate_tile(column_count, tile_rows: tl.constexpr, tile_columns: tl.constexpr):
    tile, tiles_per_row = tl.program_id(0), (column_count + tile_columns - 1) // tile_columns
    rows = (tile // tiles_per_row).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    columns = (tile % tiles_per_row) * tile_columns + tl.arange(0, tile_columns)
    return rows[:, None], columns[None, :]


@triton.jit
def _forward_kernel(
    x,
    output,
    weight,
    bias,
    mean,
    variance,
    epsilon,
    row_count,
    column_count,
    x_stride,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
):
    rows, columns = _locate_tile(column_count, tile_rows, tile_columns)
    is_column = columns < column_count
    mask = (rows < row_count) & is_column
    scale = tl.load(weight + columns, is_column)
    scale *= tl.rsqrt(tl.load(variance + columns, is_column, 1.0) + epsilon)
    shift = tl.load(bias + columns, is_column) - scale * tl.load(mean + columns, is_column)
    values = tl.load(x + rows * x_stride + columns, mask).to(tl.float32) * scale + shift
    # Unlike tl.maximum, this propagates NaN, so that a diverged run is detected.
    tl.store(output + rows * column_count + columns, tl.where(values < 0, 0.0, values), mask)


@triton.jit
def _backward_kernel(
    gradient,
    output,
    result,
    weight,
    variance,
    epsilon,
    row_count,
    column_count,
    result_stride,
    accumulate: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
):
    rows, columns = _locate_tile(column_count, tile_rows, tile_columns)
    is_column = columns < column_count
    mask, offsets = (rows < row_count) & is_column, rows * column_count + columns
    scale = tl.load(weight + columns, is_column)
    scale *= tl.rsqrt(tl.load(variance + columns, is_column, 1.0) + epsilon)
    values = tl.load(gradient + offsets, mask).to(tl.float32) * scale
    values = tl.where(tl.load(output + offsets, mask) > 0, values, 0.0)
    targets = result + rows * result_stride + columns
    if accumulate:
        values += tl.load(targets, mask).to(tl.float32)
    tl.store(targets, values, mask)
