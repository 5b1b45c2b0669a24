"""The time and the memory of a piece of PyTorch work."""

import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

BURSTS = 5
BURST_MS = 25


@functools.cache
def enter(device: str) -> None:
    """Moves to a stream that can be captured. Backward runs where forward ran, so call it before any work."""
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())


def release(device: str) -> None:
    """Leaves the memory of finished work to the other processes."""
    if device == "cuda":
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def forget_tuning() -> None:
    """Triton picks a kernel's tiles by timing them. Its next call does that again, and compiles nothing."""
    if tuning := sys.modules.get("triton.runtime.autotuner"):
        for tuner in gc.get_objects():
            if issubclass(type(tuner), tuning.Autotuner):
                tuner.cache.clear()


def _burst_ms(work: Work, calls: int, device: str) -> float:
    if device == "cpu":
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - began) * 1000 / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if calls > 1:
        work()  # keeps the GPU busy while the first timed call is launched
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls


def _median_ms(work: Work, device: str, least_calls: int) -> float:
    calls = max(least_calls, min(50, int(BURST_MS / _burst_ms(work, 1, device))))
    return statistics.median(_burst_ms(work, calls, device) for _ in range(BURSTS))


def best_ms(work: Work, device: str, replay_below_ms: float, least_calls: int = 1) -> float:
    """Milliseconds a call of warm work takes, launched from Python or replayed as a graph: the faster."""
    launched = _median_ms(work, device, least_calls)
    if device == "cpu" or launched > replay_below_ms:
        return launched
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            work()
    except RuntimeError as error:
        print(f"timed without a CUDA graph, as capture failed: {error}", file=sys.stderr)
        return launched
    return min(launched, _median_ms(graph.replay, device, least_calls))


def peak_bytes(work: Work, device: str) -> int | None:
    """The most that is allocated during one call, inputs included. PyTorch counts it on a GPU only."""
    if device == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()
