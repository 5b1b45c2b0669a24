"""Checks of what only PyTorch knows: Python types, devices and dtypes. The kernels check the shapes."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from heed._library import MAX_RANK

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
_AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")  # from PyTorch 2.4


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


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x if x.dim() == 4 else x.flatten(2, -2)
    return x if x.dtype == dtype else x.to(dtype)


def as_bias(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return x if x is None or x.dtype == dtype else x.float()


def as_softcap(softcap: Any) -> Any:
    """As the kernels take it, with 0 for none."""
    if softcap is None:
        return 0.0
    is_number = isinstance(softcap, (float, Real)) and not isinstance(softcap, bool)
    if not is_number or not 1e-37 < softcap < 1e38:
        raise refusal("softcap", "be a positive, finite number, or None", repr(softcap))
    return softcap


def check_floats(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    relative_bias: Tensor | None,
    sinks: Tensor | None = None,
) -> torch.dtype:
    """Returns the dtype of the result."""
    check_tensor("q", q, FLOATS, q)
    device_type = q.device.type
    if device_type not in ("cpu", "cuda", "meta"):
        raise refusal("q", "be on the CPU or a CUDA device", q.device)
    autocast = _autocast_dtype(device_type)
    check_tensor("k", k, FLOATS if autocast else (q.dtype,), q)
    check_tensor("v", v, FLOATS if autocast else (q.dtype,), q)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() < 4:
            raise refusal(name, "be [batch, heads, *grid, dim]", list(x.shape))
    if (k.dim() > 4 or v.dim() > 4) and k.shape[2:-1] != v.shape[2:-1]:
        raise refusal("v", f"have the grid of k, {list(k.shape[2:-1])}", list(v.shape))
    for name, term in (("bias", bias), ("relative_bias", relative_bias), ("sinks", sinks)):
        check_optional(name, term, FLOATS if autocast else (q.dtype, torch.float32), q)
    return autocast or q.dtype


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type == "meta":
        return None
    if _AUTOCAST_TAKES_DEVICE:
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def check_numbers(scale: float | None, dropout: float, seed: int | None) -> None:
    if scale is not None and not isinstance(scale, (float, Real)):
        raise refusal("scale", "be a number", repr(scale))
    if not isinstance(dropout, (float, Real)) or not 0 <= dropout < 1:
        raise refusal("dropout", "be at least 0 and below 1", repr(dropout))
    if seed is not None and not (is_whole(seed) and -(2**63) <= seed < 2**64):
        raise refusal("seed", "be a whole number of 64 bits", repr(seed))
