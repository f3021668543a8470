"""A test double of `pycuda.driver` that enforces its usage rules.

A stream executes its work only when it is synchronized, and new memory is poisoned, so code that
reads or reuses a buffer too early gets wrong values.
"""

import enum
import itertools
import threading
import weakref
from types import ModuleType

import numpy as np

_POISON_BYTE = 0xFF  # As float32, NaN.


def create_module(name, *members, **values):
    """Return a module that contains `members`, each under its `__name__`, and `values`."""
    module = ModuleType(name)
    vars(module).update({member.__name__: member for member in members}, **values)
    return module


def track_resource(gpu, resource, kind):
    """Bind `resource` to the current context, in which it must be freed with no work queued."""
    context, key = gpu.context_stack[-1], object()
    gpu.live_resources[key] = kind

    def on_free():
        del gpu.live_resources[key]
        if gpu.context_stack[-1:] != [context]:
            gpu.violations.append(f"{kind} freed outside its context")
        if any(queue for owner, queue in gpu.streams.values() if owner is context):
            gpu.violations.append(f"{kind} freed with work queued")

    weakref.finalize(resource, on_free)


def create_pycuda_module(gpu):
    """Return a `pycuda` module that operates on the state `gpu`."""
    addresses = itertools.count(1 << 32, 1 << 32)

    class Error(Exception):
        pass

    def record_call(name, needs_context=True):
        if gpu.should_fail(name, needs_context):
            raise Error(f"{name} failed: unknown error")

    class device_attribute(enum.IntEnum):
        MULTIPROCESSOR_COUNT = 16
        INTEGRATED = 18

    class host_alloc_flags:
        DEVICEMAP = 2

    def init(flags=0):
        record_call("init", needs_context=False)

    class Device:
        def __init__(self, ordinal, /):
            gpu.require(gpu.calls["init"], "Device before init")
            record_call("Device", needs_context=False)

        def name(self):
            return gpu.name

        def compute_capability(self):
            return 8, 7

        def get_attribute(self, attribute, /):
            return {16: gpu.multiprocessor_count, 18: int(gpu.integrated)}[attribute]

        def retain_primary_context(self):
            record_call("retain_primary_context", needs_context=False)
            context = Context()
            context._thread = threading.current_thread()
            gpu.live_resources[context] = "primary context"
            return context

    class Context:
        def push(self):
            record_call("push", needs_context=False)
            gpu.context_stack.append(self)
            gpu.live_resources[self, threading.current_thread()] = "context on a stack"

        @staticmethod
        def pop():
            gpu.require(gpu.context_stack, "pop with no current context")
            del gpu.live_resources[gpu.context_stack.pop(), threading.current_thread()]
            record_call("pop", needs_context=False)

        def detach(self):
            gpu.require(self._thread is threading.current_thread(), "detach on another thread")
            gpu.require(gpu.live_resources.pop(self, None), "context detached twice")

    class Stream:
        def __init__(self, flags=0):
            record_call("Stream")
            self._handle, self._queue = next(addresses), []
            gpu.streams[self._handle] = gpu.context_stack[-1], self._queue
            track_resource(gpu, self, "stream")

        @property
        def handle(self):
            return self._handle

        def synchronize(self):
            work = self._queue[:]
            self._queue.clear()
            record_call("synchronize")
            for step in work:
                step()

    class DeviceAllocation:
        def __int__(self):
            return self._address

    def mem_alloc(size, /):
        record_call("mem_alloc")
        gpu.require(type(size) is int, "size must be an int")
        allocation = DeviceAllocation()
        allocation._address = address = next(addresses)
        gpu.memory[address] = np.full(size, _POISON_BYTE, np.uint8)
        track_resource(gpu, allocation, "device memory")
        weakref.finalize(allocation, gpu.memory.pop, address)
        return allocation

    class HostAllocation:
        def get_device_pointer(self):
            gpu.require(self._flags & 2, "a device pointer to memory that is not mapped")
            gpu.memory[address := next(addresses)] = self._bytes
            weakref.finalize(self, gpu.memory.pop, address)
            return address

    def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
        record_call("pagelocked_empty")
        allocation = HostAllocation()
        allocation._bytes = np.full(
            np.prod(shape) * np.dtype(dtype).itemsize, _POISON_BYTE, np.uint8
        )
        allocation._flags = mem_flags
        allocation.__array_interface__ = (
            allocation._bytes.view(dtype).reshape(shape).__array_interface__
        )
        track_resource(gpu, allocation, "pinned memory")  # Every view of it keeps it alive.
        return np.asarray(allocation)

    def get_copy_buffers(name, host, device, stream):
        record_call(name)
        gpu.require(stream is not None, f"{name} on the default stream")
        owner = host.base.base if isinstance(host.base, np.ndarray) else host.base
        gpu.require(isinstance(owner, HostAllocation), f"{name} with pageable memory")
        gpu.require(host.flags.c_contiguous, f"{name} with a non-contiguous array")
        memory = gpu.memory.get(int(device), ())
        gpu.require(host.nbytes <= len(memory), f"{name} outside device memory")
        # As on a real GPU, queued work holds an address, and does not keep the memory alive.
        return owner._bytes[: host.nbytes], memory[: host.nbytes]

    def memcpy_htod_async(dest, src, stream=None):
        host, device = get_copy_buffers("memcpy_htod_async", src, dest, stream)
        stream._queue.append(lambda: np.copyto(device, host))

    def memcpy_dtoh_async(dest, src, stream=None):
        host, device = get_copy_buffers("memcpy_dtoh_async", dest, src, stream)
        stream._queue.append(lambda: np.copyto(host, device))

    classes = Error, device_attribute, host_alloc_flags, Device, Context, Stream
    classes += DeviceAllocation, HostAllocation
    functions = init, mem_alloc, pagelocked_empty, memcpy_htod_async, memcpy_dtoh_async
    return create_module("pycuda", driver=create_module("pycuda.driver", *classes, *functions))
