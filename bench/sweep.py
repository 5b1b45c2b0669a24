"""Times seeded random calls beside the best of SDPA's back ends, worst first: python3 -m bench.sweep"""

import argparse
import dataclasses
import functools
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench import attention, everyday, record, tables, timing, workers
from bench.everyday import Everyday
from bench.tables import CLOSE_ENOUGH, Json
from bench.workers import Result, problem

CONTENDERS = ("heed", *everyday.SDPA)
MOST_WORKERS = 14
CALLS_IN_A_WAVE = 3  # for each worker
MOST_ELEMENTS = 2**28  # of any tensor that a contender makes


def _between(dice: random.Random, low: float, high: float) -> float:
    return low * math.exp(dice.random() * math.log(high / low))


def _length(dice: random.Random, low: int, high: int) -> int:
    """Half are powers of two, as in most models."""
    length = _between(dice, low, high)
    return max(low, 1 << round(math.log2(length))) if dice.random() < 0.5 else round(length)


def _draw_item(dice: random.Random) -> Everyday:
    """A call on a batch of one."""
    kind = dice.choices(["short", "middle", "long", "cross", "few keys", "few queries"], [3, 4, 5, 1, 2, 3])[
        0
    ]
    queries = keys = _length(dice, *{"short": (4, 128), "middle": (129, 1024)}.get(kind, (1024, 16384)))
    if kind == "cross":
        queries, keys = _length(dice, 64, 4096), _length(dice, 129, 4096)
    elif kind == "few keys":
        keys = _length(dice, 4, 256)
    elif kind == "few queries":
        queries, keys = dice.choice([1, _length(dice, 2, 256)]), _length(dice, 512, 65536)
    heads = dice.choice([4, 6, 8, 12, 16, 24, 32])
    group = dice.choice([size for size in (1, 1, 1, 1, 2, 4, 8) if heads % size == 0])
    dim = dice.choices([16, 32, 40, 64, 72, 80, 96, 128, 160, 192, 256], [1, 3, 1, 9, 1, 1, 1, 9, 1, 1, 2])[0]

    patterns: list[dict[str, Any]] = [{}, {}, {}, {"key_lengths": True}, {"mask": "padding"}]
    if queries <= keys:
        patterns += [{"causal": True}] * 3 + [{"mask": "causal"}, {"causal": True, "key_lengths": True}]
    if queries <= keys and keys >= 1024:
        patterns.append({"causal": True, "window": _length(dice, 64, keys // 2)})
    if queries == keys >= 1024:
        patterns += [{"causal": True, "documents": _length(dice, 128, keys // 2)}, {"mask": "blocks"}]
    biases: list[Any] = [None, "shared", "each", "table", "alibi"]
    bias = dice.choices(biases, [28, 4, 1, 2, 2])[0]
    forward_only = dice.random() < (0.7 if kind == "few queries" else 0.2)
    return Everyday(
        *(1, heads, heads // group, queries, keys, dim),
        value_dim=128 if dim == 192 else None,
        dtype=dice.choices([None, torch.float16, torch.float32], [7, 2, 1])[0],
        bias=bias,
        fp32_bias=bias in ("shared", "table") and dice.random() < 0.3,
        dropout=0.1 if not forward_only and dice.random() < 0.2 else 0.0,
        deterministic=not forward_only and dice.random() < 0.12,
        forward_only=forward_only,
        **dice.choice(patterns),
    )


def draw(seed: int, index: int) -> Everyday:
    """A call whose floor on an H100 is about 0.02 to 1 ms. It depends on no other call of the sweep."""
    dice = random.Random(f"{seed} {index}")
    while True:
        case = _draw_item(dice)
        operations, traffic = case.needed_work()["ms"]
        floor = max(operations / 721e9, traffic / 3.03e9)
        largest = case.heads * max(case.queries, case.keys) * case.dim
        if case.bias or case.mask or case.documents or case.window or (case.causal and case.key_lengths):
            largest = max(largest, (case.heads if case.bias else 1) * case.queries * case.keys)
        batch = min(max(1, round(_between(dice, 0.02, 0.5) / floor)), MOST_ELEMENTS // largest, 16384)
        if batch >= 1 and batch * floor <= 1:
            return dataclasses.replace(case, batch=batch)


def _calls(case: Everyday, device: str) -> Iterator[tuple[str, attention.Call | Result]]:
    """Each contender's call on the same inputs, once it has run."""
    timing.enter(device)
    inputs = attention.inputs_of(case, device)
    for name in CONTENDERS:
        try:
            yield name, attention.first_call(case, name, inputs)
        except RuntimeError as error:
            if name == "heed":
                raise
            yield name, problem("failed", error)


def warm_up(cases: list[Everyday], device: str) -> None:
    """Has cuDNN build its plans, which takes far longer than all the timing."""
    for case in cases:
        for _ in _calls(case, device):
            pass
    timing.release(device, collect=False)


def measure(case: Everyday, device: str) -> Result:
    results: Json = {}
    outs, calls = {}, {}
    for name, call in _calls(case, device):
        if isinstance(call, attention.Call):
            results[name] = {"status": "ok", "ms": timing.quick_ms(call.both, device)}
            outs[name], calls[name] = call.forward().detach(), call
        else:
            results[name] = call
    if "heed" not in outs:
        return problem("failed", results["heed"]["reason"])
    out = outs.pop("heed").float()
    # This only guards the timing against a gross fault. The tests hold the values to their bound.
    agrees = (bool((out - other).norm() <= 0.03 * out.norm()) for other in outs.values())
    is_right = bool(out.isfinite().all()) and (case.dropout > 0 or not outs or any(agrees))
    # SDPA gets ALiBi in 16 bits, which at long distances is too coarse, so the definition has the last word.
    is_right = is_right or all(share <= 1 for share in attention.check(case, "heed", calls["heed"]).values())
    timing.release(device, collect=False)
    if not is_right:
        return problem("wrong", "the output is far from SDPA's and from the definition")
    return {"status": "ok", "ratio": tables.speed_up(results, "ms"), "results": results}


def run(cases: dict[int, Everyday], device: str, count: int, seconds: float) -> Iterator[tuple[int, Result]]:
    """In each wave `count` processes warm up side by side, and then time their calls one at a time."""
    deadline = time.monotonic() + seconds
    # Forking spares each process PyTorch's import, but threads and a CUDA context do not survive it.
    can_fork = device == "cuda" and not torch.cuda.is_initialized() and torch.get_num_threads() == 1
    start = functools.partial(workers.Worker, fork=can_fork)
    pool = [start() for _ in range(min(count, len(cases)))]
    left = list(cases)
    try:
        for size in (1, *[CALLS_IN_A_WAVE] * len(cases)):  # a small first wave gives some results soon
            wave, left = left[: size * len(pool)], left[size * len(pool) :]
            shares = [wave[place :: len(pool)] for place in range(len(pool))]
            for worker, share in zip(pool, shares, strict=True):
                worker.pipe.send(functools.partial(warm_up, [cases[index] for index in share], device))
            for place, worker in enumerate(pool):
                failed = workers.has_failed(worker.answer(deadline - time.monotonic()))
                if time.monotonic() >= deadline:
                    return
                if failed:
                    worker.stop()
                    pool[place] = start()
            for place, share in enumerate(shares):
                for index in share:
                    pool[place].pipe.send(functools.partial(measure, cases[index], device))
                    result = pool[place].answer(deadline - time.monotonic())
                    if time.monotonic() >= deadline:
                        return
                    yield index, result
                    if workers.has_failed(result):  # a CUDA error stays with its process
                        pool[place].stop()
                        pool[place] = start()
            if not left:
                return
    finally:
        for worker in pool:
            worker.process.kill()
        for worker in pool:
            worker.stop()


def summary(calls: list[Json], shown: int) -> str:
    """A ratio is the time of SDPA's best back end over heed's, so above 1 heed is faster."""
    lines = [
        f"{call['status']}: call {call['index']}, {call['description']}: {call['reason']}"
        for call in calls
        if call["status"] != "ok"
    ]
    rated = sorted((call for call in calls if call.get("ratio")), key=lambda call: call["ratio"])
    for call in rated[:shown]:
        best = tables.best_peer(call["results"], "ms")
        times = (f"{name} {tables.milliseconds(call['results'][name]['ms'])}" for name in ("heed", best))
        lines.append(
            f"{call['ratio']:5.2f}×  {', '.join(times)} ms  call {call['index']}: {call['description']}"
        )
    ratios = [call["ratio"] for call in rated]
    lines.append(f"{len(calls)} calls, {len(rated)} of them timed beside SDPA")
    if ratios:
        slow = sum(ratio < CLOSE_ENOUGH for ratio in ratios)
        lines[-1] += (
            f": median {statistics.median(ratios):.2f}×, worst {ratios[0]:.2f}×, {slow} below {CLOSE_ENOUGH}×"
        )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=record.positive_whole, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only", type=int, nargs="+", metavar="CALL", help="the numbers of calls to time again"
    )
    parser.add_argument("--seconds", type=record.positive, default=3600, help="stops after so many")
    parser.add_argument(
        "--show", type=record.positive_whole, default=40, help="how many of the worst to print"
    )
    parser.add_argument(
        "--workers", type=record.positive_whole, help="processes; each takes up to 5 GiB of the GPU"
    )
    parser.add_argument("--cpu", dest="device", action="store_const", const="cpu", default="cuda")
    parser.add_argument("--shrink", type=record.positive_whole, help="divides sizes; 1, or 16 with --cpu")
    parser.add_argument("--output", type=Path, default=record.ROOT / "build" / "sweep.json")
    options = parser.parse_args()
    sys.path.append(str(record.ROOT / "python"))  # the workers inherit it; an installed heed comes first
    if options.device == "cuda":
        torch.set_num_threads(1)

    shrink = options.shrink or (16 if options.device == "cpu" else 1)
    cases = {
        index: draw(options.seed, index).shrunk(shrink) for index in options.only or range(options.calls)
    }
    count = options.workers or (1 if options.device == "cpu" else min(workers.usable_cores(), MOST_WORKERS))
    calls: list[Json] = []
    results = {"benchmark": "sweep", "seed": options.seed, "calls": calls}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for index, result in run(cases, options.device, count, options.seconds):
        calls.append({"index": index, "description": cases[index].describe(), **result})
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(summary(calls, options.show), flush=True)
    options.output.write_text(json.dumps(record.describe(options.device) | results, indent=1) + "\n")
    return int(not calls or any(call["status"] != "ok" for call in calls))


if __name__ == "__main__":
    sys.exit(main())
