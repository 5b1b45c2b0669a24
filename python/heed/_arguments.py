"""Checks of what only PyTorch knows: Python types, devices and dtypes. The kernels check the shapes."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from heed._library import MAX_RANK

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)


def refusal(name: str, rule: str, found: object) -> ValueError:
    return ValueError(f"attention: {name} must {rule}, got {found}")


def is_whole(value: object) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)


def whole(value: Any) -> Any:
    """A plain int, unless it is a size that torch.compile keeps symbolic."""
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def check_tensor(name: str, x: Any, dtypes: tuple[torch.dtype, ...], q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise refusal(name, "be a tensor", type(x).__name__)
    if x.dtype not in dtypes:
        raise refusal(name, "be " + " or ".join(map(str, dict.fromkeys(dtypes))), x.dtype)
    if x.device != q.device:
        raise refusal(name, f"be on {q.device}, as q is", x.device)
    if x.dim() > MAX_RANK:
        raise refusal(name, f"have at most {MAX_RANK} axes", list(x.shape))


def check_optional(name: str, x: Any, dtypes: tuple[torch.dtype, ...], q: Tensor) -> None:
    if x is not None:
        check_tensor(name, x, dtypes, q)


def dropout_state(seed: int | None, device: torch.device) -> Tensor:
    """The seed, then a step and a first example of 0. It is made on the device, so a graph can capture it."""
    if seed is None:
        first = torch.randint(2**62, (1,), dtype=torch.int64, device=device)
    else:
        signed = int(seed) - 2**64 if seed >= 2**63 else int(seed)
        first = torch.full((1,), signed, dtype=torch.int64, device=device)
    return torch.nn.functional.pad(first, (0, 2))
