"""Checks and times heed's attention beside every installed peer: python3 -m bench.attention [--cpu]"""

import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from bench import everyday, gated, lightning, neighborhood, record, softmax, tables, timing
from bench.softmax import Forward, Inputs
from bench.workers import Job, Result, problem


class Case(Protocol):
    """What a kind of attention supplies. softmax.Softmax is the model."""

    def __hash__(self) -> int: ...
    def describe(self) -> str: ...
    def shrunk(self, factor: int) -> "Case": ...
    def inputs(self, dtype: torch.dtype) -> Inputs: ...
    def needed_work(self) -> dict[str, tuple[float, float]]: ...
    def definition(self, x: Inputs) -> Tensor: ...
    def contenders(self) -> dict[str, Callable[[Inputs], Forward]]: ...


CASES: dict[str, Case] = {
    **softmax.CASES,
    **everyday.CASES,
    **lightning.CASES,
    **gated.CASES,
    **neighborhood.CASES,
}
COMPILED_PEERS = {"flex", "flash-attn-4", "fla-chunk", "fla-fused", "flash-qla"}  # a process for each case
CASES_AT_ONCE = 8  # whose processes compile side by side, and share the GPU's memory
REFUSALS = (
    "No available kernel",
    "No viable backend",
    "not have been used in the graph",
    "not differentiable",
    "on Hopper GPUs produces incorrect results",
)
REPLAY_BELOW_MS = 10  # Python can take 4 ms to launch a peer's kernels.


def differentiate(out: Tensor, inputs: Inputs, d_out: Tensor) -> dict[str, Tensor]:
    leaves = {f"d_{name}": x for name, x in inputs.items() if x.requires_grad}
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out) if leaves else ()
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


@dataclass
class Call:
    inputs: Inputs
    forward: Forward
    d_out: Tensor
    deterministic: bool = False

    def both(self) -> dict[str, Tensor]:
        with timing.deterministic(self.deterministic):
            return differentiate(self.forward(), self.inputs, self.d_out)


def errors(case: Case, call: Call) -> dict[str, float]:
    """The largest error of the output and of each gradient on one key head, as a share of what is allowed."""
    group = case.heads // case.key_heads if isinstance(case, (everyday.Everyday, gated.Gated)) else 1
    heads = max(call.inputs[name].shape[1] for name in "qv")

    def last_head(x: Tensor) -> Tensor:
        return x.detach()[:, -group if x.shape[1] == heads else -1 :].clone()

    def by_definition(dtype: torch.dtype) -> dict[str, Tensor]:
        inputs = {
            name: last_head(x).to(dtype).requires_grad_(x.requires_grad)
            if x.requires_grad or name in ("q", "k", "v")
            else last_head(x)
            for name, x in call.inputs.items()
        }
        return differentiate(case.definition(inputs), inputs, last_head(call.d_out).to(dtype))

    dtype = call.d_out.dtype
    found = {name: last_head(x) for name, x in call.both().items()}
    exact, naive = by_definition(torch.float64), by_definition(dtype)
    shares = {}
    for name, right in exact.items():
        size = right.abs().max()
        # What the plain formula loses in this dtype, twice, and a few roundings of the largest value.
        allowed = 2 * (naive[name] - right).abs().max() + max(2 * torch.finfo(dtype).eps, 1e-4) * size
        shares[name] = round(((found[name] - right).abs().max() / allowed).item(), 3)
    return shares


def inputs_of(case: Case, device: str) -> Inputs:
    torch.manual_seed(0)
    with torch.device(device):
        return case.inputs(torch.bfloat16 if device == "cuda" else torch.float32)


def first_call(case: Case, contender: str, inputs: Inputs) -> Call | Result:
    """A call that has run once, or why there is none."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # SDPA explains each backend that it passes over
            forward = case.contenders()[contender](inputs)
            call = Call(inputs, forward, torch.randn_like(forward()), getattr(case, "deterministic", False))
            call.both()
    except ModuleNotFoundError as error:
        return problem("missing", error)
    except TimeoutError as error:
        return problem("skipped", error)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or any(words in str(error) for words in REFUSALS):
            return problem("refused", error)
        raise
    return call


@functools.lru_cache(maxsize=1)
def prepare(case: Case, contender: str, device: str) -> Call | Result:
    timing.enter(device)
    return first_call(case, contender, inputs_of(case, device))


def check(case: Case, contender: str, call: Call) -> dict[str, float]:
    """Each contender draws its own dropout mask, so such a call is checked without dropout."""
    if not isinstance(case, everyday.Everyday) or not case.dropout:
        return errors(case, call)
    return errors(case, replace(call, forward=replace(case, dropout=0).contenders()[contender](call.inputs)))


def warm_up(case: Case, contender: str, device: str) -> None:
    prepare(case, contender, device)
    timing.forget_tuning()  # the other processes disturbed it
    timing.release(device)


def measure(case: Case, contender: str, device: str) -> Result:
    call = prepare(case, contender, device)
    if not isinstance(call, Call):
        return call
    shares = check(case, contender, call)
    wrong = [name for name, share in shares.items() if not share <= 1]
    result: Result = (
        problem("wrong", f"too far from the definition: {', '.join(wrong)}") if wrong else {"status": "ok"}
    )
    result["error_share"] = shares
    if wrong and contender == "heed":
        return result  # an inexact peer is still timed, as leaving it out would flatter heed
    if device != "cpu":
        call.both()  # A peer may tune itself in its first call, and keep tensors for that.
        timing.release(device)
        inputs = torch.cuda.memory_allocated()
        result["peak_bytes"] = (timing.peak_bytes(call.both, device) or 0) - inputs
    result["forward_ms"] = timing.best_ms(call.forward, device, REPLAY_BELOW_MS)
    result["ms"] = timing.best_ms(call.both, device, REPLAY_BELOW_MS)
    timing.release(device)
    return result


def main() -> int:
    peers = dict.fromkeys(name for case in CASES.values() for name in case.contenders() if name != "heed")
    parser = record.argument_parser(__doc__, CASES, peers)
    parser.add_argument("--shrink", type=int, help="divides batch, heads and lengths; 1, or 8 with --cpu")
    options = parser.parse_args()
    device = options.device
    shrink = options.shrink if options.shrink is not None else 8 if device == "cpu" else 1
    if shrink <= 0:
        parser.error("--shrink must be above 0")
    sys.path.append(str(record.ROOT / "python"))  # the workers inherit it; an installed heed comes first

    jobs = []
    cases: dict[str, dict[str, Any]] = {}
    for name in options.cases or CASES:
        case = CASES[name].shrunk(shrink)
        cases[name] = {"description": case.describe()}
        if device == "cuda":
            cases[name]["floor"] = record.floor(case.needed_work(), options)
        for contender in case.contenders():
            if contender != "heed" and options.peers is not None and contender not in options.peers:
                continue
            timed = functools.partial(measure, case, contender, device)
            if contender in COMPILED_PEERS:
                warm = functools.partial(warm_up, case, contender, device)
                jobs.append(Job(name, contender, f"{name} {contender}", timed, warm))
            else:
                jobs.append(Job(name, contender, "heed" if contender == "heed" else "peers", timed))
    results = record.measure("attention", cases, jobs, options, CASES_AT_ONCE)
    print(tables.attention(tables.rows_of(results)))
    return record.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
