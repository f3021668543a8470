"""A fake GPU with `tensorrt` and `pycuda`, which computes with ONNX Runtime.

Inside `with fake_gpu() as gpu:`, a `TensorRTEngine` works. Close it before the block ends.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from support.gpu.bindings_double import create_bindings_module
from support.gpu.pycuda_double import create_pycuda_module
from support.gpu.tensorrt_double import create_tensorrt_module


class FakeGpuState:
    """The state that the doubles share, and a test's fault injection.

    `failing` maps a function's name to the number of its next calls that fail, as the real function
    would. `hooks` maps a function's name to a callback that runs first, and may block or raise.
    """

    def __init__(self, version, name, multiprocessor_count, failing, integrated):
        self.version, self.name, self.multiprocessor_count = version, name, multiprocessor_count
        self.integrated = integrated
        self.failing = Counter(failing)
        self.hooks = {}
        self.calls = Counter()
        self.batches = []
        self.builds = []
        self.violations = []
        self.live_resources = {}
        self.memory = {}
        self.streams = {}
        self._thread_local = threading.local()

    @property
    def context_stack(self):
        """The calling thread's context stack."""
        return vars(self._thread_local).setdefault("stack", [])

    def require(self, condition, rule):
        """Raise unless `condition`, and record `rule`: the code under test may catch the error."""
        if not condition:
            self.violations.append(rule)
            raise AssertionError(rule)

    def should_fail(self, function_name, needs_context=True):
        """Record a call of `function_name`, and return whether it must fail."""
        self.require(
            self.context_stack or not needs_context, f"{function_name} with no current context"
        )
        self.calls[function_name] += 1
        if function_name in self.hooks:
            self.hooks[function_name]()
        if self.failing[function_name] > 0:
            self.failing[function_name] -= 1
            return True
        return False

    def assert_no_violations_or_leaks(self):
        """Assert that no API rule was violated, and that every resource was released."""
        assert not self.violations, self.violations
        assert not self.live_resources, f"never released: {list(self.live_resources.values())}"


@contextmanager
def fake_gpu(
    version="10.3.0",
    *,
    name="Orin",
    multiprocessor_count=8,
    failing=(),
    has_cuda_graphs=False,
    integrated=False,
):
    """Install the doubles in `sys.modules` and yield their state. Fail on a violation or a leak.

    `failing` is a list of function names that each fail once, or a mapping of names to counts.
    """
    gpu = FakeGpuState(version, name, multiprocessor_count, failing, integrated)
    pycuda = create_pycuda_module(gpu)
    with pytest.MonkeyPatch.context() as patch:
        for module in create_tensorrt_module(gpu), pycuda, pycuda.driver:
            patch.setitem(sys.modules, module.__name__, module)
        patch.setitem(
            sys.modules,
            "cuda.bindings.driver",
            create_bindings_module(gpu) if has_cuda_graphs else None,
        )
        yield gpu
    gpu.assert_no_violations_or_leaks()
    threads = [thread for thread in threading.enumerate() if thread.name == "plateful-gpu"]
    assert not threads, "an engine's thread is still running"
