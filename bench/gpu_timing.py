"""What the GPU benchmarks share: timing, the GPU's bandwidth, and a row of results."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Row(NamedTuple):
    name: str
    figures: str
    is_met: bool | None = None
    """None if there is no target."""

    def __str__(self) -> str:
        verdict = {None: "", True: " (target met)", False: " (target missed)"}[self.is_met]
        return f"{self.name}: {self.figures}{verdict}"


def seconds(work: Callable[[], object], device: str, repeats: int, as_graph: bool = True) -> float:
    """On a GPU, of a graph's replay, as an engine would run it."""
    work()
    if device == "cuda" and as_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def bandwidth(device: str) -> float:
    """Bytes read in a second, by a sum over far more than the GPU's cache holds."""
    values = torch.randn(2**30 if device == "cuda" else 2**10, device=device)
    return float(values.nbytes / seconds(values.sum, device, 20))
