"""The test doubles match the real bindings, and enforce the rules that they claim to."""

import enum
import importlib
import importlib.util
import inspect
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import MemberDescriptorType

import numpy as np
import pytest

from support.gpu import describe_api
from support.gpu.gpu_double import fake_gpu
from support.gpu.install_bindings import BINDINGS_DIRECTORY, RELEASES, get_skip_reason

PROPERTY_TYPES = (property, MemberDescriptorType)


def describe_real_api(*arguments):
    """Return the description of a real module that describe_api.py prints."""
    command = [sys.executable, describe_api.__file__, *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def get_double_members(module, version="10.3.0"):
    """Return the members that the double defines, except those inherited from built-in classes."""
    with fake_gpu(version):
        members = dict(describe_api.walk_members(importlib.import_module(module)))
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, (enum.Enum, *PROPERTY_TYPES))
        or str(getattr(member, "__module__", "")).startswith("support.gpu.")
        or (isinstance(member, type) and issubclass(member, enum.Enum))
    }


def parse_overloads(name, doc):
    """Yield each signature in a pybind11 or Boost.Python docstring, as (name, optional) pairs."""
    for text in re.findall(rf"^(?:\d+\. )?{name}\((.*)\) ->", doc, re.MULTILINE):
        if re.match(r"[ \[]*\(", text):
            parameters = re.findall(r"\([\w.]+\)(\w+)(=?)", text)
        else:
            parameters = re.findall(r"(?:^|, )(\w+): [^,=]*(=?)", text)
        yield [(parameter, bool(default)) for parameter, default in parameters]


def is_compatible(real, double):
    """Return whether the `real` signature accepts every call that the `double` one does."""
    return (
        len(double) <= len(real)
        and all(optional for _, optional in real[len(double) :])
        and all(
            (parameter.name in (name, "self") or parameter.kind is parameter.POSITIONAL_ONLY)
            and (optional or parameter.default is parameter.empty)
            for parameter, (name, optional) in zip(double, real, strict=False)
        )
    )


def find_mismatches(double, real):
    """Yield a message for each member of `double` that differs from `real`."""
    for name, member in double.items():
        if name not in real:
            yield f"{name} does not exist"
        elif isinstance(member, enum.Enum) and int(member) != real[name]:
            yield f"{name} is {real[name]}"
        elif inspect.isfunction(member):
            parameters = list(inspect.signature(member).parameters.values())
            signatures = list(parse_overloads(name.split(".")[-1], real[name]))
            if not any(is_compatible(signature, parameters) for signature in signatures):
                yield f"{name} takes {signatures}"


@pytest.mark.parametrize("release", RELEASES)
def test_tensorrt_double_has_only_real_names_values_and_signatures(release):
    if reason := get_skip_reason(release):
        pytest.skip(reason)
    real, double = (
        describe_real_api("tensorrt_bindings", BINDINGS_DIRECTORY / release),
        get_double_members("tensorrt", release),
    )
    assert "IExecutionContext.execute_async_v3" in double
    assert list(find_mismatches(double, real)) == []
    for name in "BuilderFlag.FP16", "ILayer.precision", "ILayer.set_output_type":
        assert (name in double) == (name in real), name


def test_pycuda_double_has_only_real_names_values_and_signatures():
    if importlib.util.find_spec("pycuda") is None:
        pytest.skip("pycuda is missing: it compiles only against the CUDA toolkit")
    double = get_double_members("pycuda.driver")
    assert "memcpy_htod_async" in double
    assert list(find_mismatches(double, describe_real_api("pycuda.driver"))) == []


@pytest.mark.parametrize(
    "method",
    [lambda self: 0, lambda self, data: 0, lambda self, model=0: 0, lambda self, model, x, y: 0],
)
def test_find_mismatches_detects_wrong_signature(method):
    real = {"Parser.parse": "parse(self: Parser, model: buffer, path: str = None) -> bool"}
    assert list(find_mismatches({"Parser.parse": method}, real))
    assert not list(find_mismatches({"Parser.parse": lambda self, model: 0}, real))


@contextmanager
def push_context():
    """Yield the `pycuda.driver` double, with its primary context current."""
    with fake_gpu(), ExitStack() as teardown:
        cuda = sys.modules["pycuda.driver"]
        cuda.init()
        context = cuda.Device(0).retain_primary_context()
        teardown.callback(context.detach)
        context.push()
        teardown.callback(context.pop)
        yield cuda


def allocate_on_another_thread(cuda):
    with ThreadPoolExecutor() as pool:
        pool.submit(cuda.mem_alloc, 8).exception()


def free_on_another_thread(cuda):
    with ThreadPoolExecutor() as pool:
        pool.submit([cuda.mem_alloc(8)].clear)


def leak_memory(cuda):
    cuda.leaked_memory = cuda.mem_alloc(8)


def copy_pageable_memory(cuda):
    cuda.memcpy_htod_async(cuda.mem_alloc(8), np.zeros(8, np.uint8), cuda.Stream())


def overrun_buffer(cuda):
    cuda.memcpy_htod_async(cuda.mem_alloc(8), cuda.pagelocked_empty(9, np.uint8), cuda.Stream())


def free_before_synchronizing(cuda):
    cuda.memcpy_htod_async(cuda.mem_alloc(8), cuda.pagelocked_empty(8, np.uint8), cuda.Stream())


@pytest.mark.parametrize(
    ("misuse", "expected_message"),
    [
        (allocate_on_another_thread, "no current context"),
        (free_on_another_thread, "freed outside its context"),
        (leak_memory, "never released"),
        (copy_pageable_memory, "pageable"),
        (overrun_buffer, "outside device memory"),
        (free_before_synchronizing, "work queued"),
    ],
)
def test_pycuda_double_detects_misuse(misuse, expected_message):
    with pytest.raises(AssertionError, match=expected_message), push_context() as cuda:
        misuse(cuda)


def test_pycuda_double_runs_copies_in_order_on_synchronize():
    with push_context() as cuda:
        stream, device = cuda.Stream(), cuda.mem_alloc(1)
        source, target = cuda.pagelocked_empty(1, np.uint8), cuda.pagelocked_empty(1, np.uint8)
        source[0], target[0] = 1, 0
        cuda.memcpy_htod_async(device, source, stream)
        cuda.memcpy_dtoh_async(target, device, stream)
        source[0] = 2
        assert target[0] == 0
        stream.synchronize()
        assert target[0] == 2
        del stream, device, source, target
