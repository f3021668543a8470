"""A fast path that raises or is wrong is reported, and training continues as the plain path."""

import copy
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plateful.imaging.synthetic_dishes import draw_dish
from plateful_trainer.datasets.records import ImageSet
from plateful_trainer.models import backbones
from plateful_trainer.training import device_batches, fast_paths
from plateful_trainer.training.config import TrainingConfig
from plateful_trainer.training.cuda_graph import GraphedFunction
from plateful_trainer.training.finetune import Trainer
from plateful_trainer.training.runtime import Runtime
from support.tiny_backbones import create_tiny_densenet

RUNTIME = Runtime(torch.device("cpu"), torch.float32)


@pytest.fixture
def logged_warnings(monkeypatch):
    monkeypatch.setattr(fast_paths, "log_message", (messages := []).append)
    return messages


@pytest.fixture
def create_trainer(tmp_path):
    paths = [tmp_path / f"{dish}.jpg" for dish in ("pizza", "rice")]
    for path in paths:
        draw_dish(path.stem, 0).save(path)
    network, images = create_tiny_densenet(64), ImageSet(paths, np.arange(2))
    config, teacher = TrainingConfig(3, 2, 1e-4), np.zeros((2, 0), np.float32)
    return lambda: Trainer(copy.deepcopy(network), 2, images, teacher, config, RUNTIME)


def train_to_completion(trainer):
    for step in range(len(trainer.batches)):
        trainer.train_batch(step, trainer.batches[step])
    return list(trainer.student.parameters())


@pytest.mark.parametrize("fault", [None, "exception", "features", "gradients", "nan"])
def test_fused_blocks_are_used_only_if_they_match(
    create_trainer, logged_warnings, monkeypatch, fault
):
    def run_fused_dense_block(x, layers, final_norm):
        if fault == "exception":
            raise RuntimeError("ptxas failed")
        for layer in layers:
            x = torch.cat([x, layer.conv2(layer.norm2(layer.conv1(layer.norm1(x))))], dim=1)
        x = final_norm(x)
        faults = {"features": x + 1, "gradients": 2 * x - x.detach(), "nan": x * torch.nan}
        return faults.get(fault, x)

    expected = train_to_completion(create_trainer())
    double = SimpleNamespace(run_fused_dense_block=run_fused_dense_block)
    monkeypatch.setitem(sys.modules, "plateful_trainer.models.fused_dense_block", double)
    for module in backbones, fast_paths:
        monkeypatch.setattr(module, "supports_triton", lambda _: True)
    trainer = create_trainer()
    assert trainer.student.network.use_fused_blocks == (not fault)
    assert ["without fused" in line for line in logged_warnings] == [True] * bool(fault)
    torch.testing.assert_close(train_to_completion(trainer), expected)


@pytest.mark.parametrize("fault", [None, "capture", "replay"])
def test_cuda_graph_is_replayed_only_if_it_matches(
    create_trainer, logged_warnings, monkeypatch, fault
):
    trainer, calls, replays = create_trainer(), [], []

    def compute_gradients(*inputs):
        calls.append((inputs, trainer.compute_gradients(*inputs)))
        return calls[-1][1]

    @contextmanager
    def capture_graph(graph, **_):
        """Make `graph.replay` write the last call's results into that call's tensors."""
        yield
        if fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        (inputs, outputs), parameters = calls[-1], list(trainer.student.parameters())
        gradients = [parameter.grad for parameter in parameters]

        def replay_graph():
            replays.append(graph)
            if fault != "replay":
                torch._foreach_copy_(outputs, trainer.compute_gradients(*inputs))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

        graph.replay = replay_graph

    doubles = {"CUDAGraph": SimpleNamespace, "graph": capture_graph, "stream": nullcontext}
    for name, double in (doubles | dict.fromkeys(["Stream", "synchronize"], object)).items():
        monkeypatch.setattr(torch.cuda, name, double)
    trainer._graph = GraphedFunction(compute_gradients)
    torch.testing.assert_close(train_to_completion(trainer), train_to_completion(create_trainer()))
    assert ["without CUDA graphs" in line for line in logged_warnings] == [True] * bool(fault)
    assert (len(replays) > len(trainer.batches)) == (not fault)


@pytest.mark.parametrize("fault", [None, "exception", "pixels"])
def test_device_crops_are_used_only_if_they_match(
    create_trainer, logged_warnings, monkeypatch, fault
):
    resize_crops, batches = device_batches._resize_crops, create_trainer().batches

    def resize_with_fault(*arguments):
        if fault == "exception":
            raise torch.OutOfMemoryError
        return resize_crops(*arguments).flip(3)

    if fault:
        monkeypatch.setattr(device_batches, "_resize_crops", resize_with_fault)
    runtime = SimpleNamespace(device=RUNTIME.device, gpu_bytes=10**9)
    actual = device_batches.load_training_batches(batches, runtime, start_step=1)
    for step, (pixels, _) in zip((1, 2), actual, strict=True):
        assert (pixels.float() - batches[step][0]).abs().mean() < 1
    assert ["without crops" in line for line in logged_warnings] == [True] * bool(fault)
    assert not list(device_batches.load_training_batches(batches, runtime, len(batches)))
