"""The time and the memory of a piece of PyTorch work."""

import contextlib
import functools
import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch

Work = Callable[[], object]

BURSTS = 5
BURST_MS = 25
QUICK_BURST_MS = 2


@functools.cache
def enter(device: str) -> None:
    """Moves to a stream that can be captured. Backward runs where forward ran, so call it before any work."""
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())


def release(device: str, collect: bool = True) -> None:
    """Leaves the memory of finished work to the other processes."""
    if device == "cuda":
        if collect:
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


def quick_ms(work: Work, device: str) -> float:
    """A rougher best_ms() in a twentieth of the time: always as a graph, and in three short bursts."""
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()  # torch.cuda.graph() would first empty the allocator's cache
        try:
            work()
        finally:
            graph.capture_end()
        work = graph.replay
        work()
    first = _burst_ms(work, 1, device)
    if first > 4 * QUICK_BURST_MS:
        return first
    return statistics.median(_burst_ms(work, math.ceil(QUICK_BURST_MS / first), device) for _ in range(3))


@contextlib.contextmanager
def deterministic(is_wanted: bool) -> Iterator[None]:
    """PyTorch's deterministic mode, without its filling of every new tensor."""
    if not is_wanted:
        yield
        return
    fills, is_on = (
        torch._C._get_deterministic_fill_uninitialized_memory(),
        torch.are_deterministic_algorithms_enabled(),
    )
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler, in seconds
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(is_on)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


def peak_bytes(work: Work, device: str) -> int | None:
    """The most that is allocated during one call, inputs included. PyTorch counts it on a GPU only."""
    if device == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()
