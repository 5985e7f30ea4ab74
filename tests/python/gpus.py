"""The GPU that tests use: a real one if PyTorch sees one, else the emulator that `make test` builds."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

from moiety import _cuda

_BUILT = Path(__file__).parents[2] / "build/release/bin/libcuda-emulator.so"
IS_REAL = "MOIETY_CUDA_DRIVER" not in os.environ and torch.cuda.is_available()
DRIVER = "libcuda.so.1" if IS_REAL else os.environ.get("MOIETY_CUDA_DRIVER", str(_BUILT))
IS_THERE = IS_REAL or Path(DRIVER).exists()
DEVICE = "cuda" if IS_REAL else "cpu"


def skip_without_ucx(transport):
    """The bundle's machine may not have it."""
    if transport == "ucx":
        try:
            ctypes.CDLL("libucp.so.0")
        except OSError:
            pytest.skip("UCX is not installed")


def stand_in():
    """For a process of its own. The emulator can use host memory, so CPU tensors are taken for CUDA ones."""
    if not IS_REAL:
        os.environ["MOIETY_CUDA_DRIVER"] = DRIVER
        _cuda.gpu_of = lambda value: 0 if isinstance(value, torch.Tensor) else None
        _cuda.current_stream = lambda gpu: 0


def captured(work):
    """What `work` returns, and a function that replays it as a CUDA graph and waits.

    Under the emulator the graph has only moiety's share: torch's operations run once, during the capture.
    """
    if IS_REAL:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = work()
        return results, lambda: (graph.replay(), torch.cuda.synchronize())

    driver = ctypes.CDLL(DRIVER)
    stream, graph, runnable = (ctypes.c_void_p() for _ in range(3))

    def call(name, *arguments):
        driver.cuCtxPushCurrent_v2(None)
        assert getattr(driver, name)(*arguments) == 0, name
        driver.cuCtxPopCurrent_v2(None)

    call("cuStreamCreate", ctypes.byref(stream), 0)
    call("cuStreamBeginCapture_v2", stream, 0)
    _cuda.current_stream = lambda gpu: stream.value
    results = work()
    stand_in()
    call("cuStreamEndCapture", stream, ctypes.byref(graph))
    call("cuGraphInstantiateWithFlags", ctypes.byref(runnable), graph, 0)
    return results, lambda: (call("cuGraphLaunch", runnable, stream), call("cuStreamSynchronize", stream))
