"""Calls the C API of heed.h. Its structs are packed by hand, several times faster than ctypes builds them."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

API_VERSION = 3
NEWEST_FUNCTION = "heed_delta_forward"
MAX_RANK = 8
CPU = -1
WRONG_ARGUMENT, OUT_OF_MEMORY = 1, 2
DTYPES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.bool: 6,
}

_CONTEXT = struct.Struct("qPPP")
_TENSOR_BY_RANK = [
    struct.Struct("Pqq" + 2 * f"{rank}q{8 * (MAX_RANK - rank)}x") for rank in range(MAX_RANK + 1)
]
_ABSENT = _TENSOR_BY_RANK[0].pack(0, 0, 0)


def _load() -> ctypes.CDLL:
    package = Path(__file__).resolve().parent
    installed, built = package / "libheed.so", package.parent.parent / "build" / "libheed.so"
    path = os.environ.get("HEED_LIBRARY") or str(installed if installed.exists() else built)
    advice = (
        "Build it with `cmake -B build && cmake --build build`, or set HEED_LIBRARY to a current libheed.so."
    )
    try:
        library = ctypes.CDLL(os.path.abspath(path))
        version = library.heed_api_version()
    except (OSError, AttributeError) as error:
        raise ImportError(f"heed cannot load its library: {error}. {advice}") from None
    if version != API_VERSION:
        raise ImportError(f"{path} has version {version} of heed's C API, not {API_VERSION}. {advice}")
    if not hasattr(library, NEWEST_FUNCTION):
        raise ImportError(f"{path} is older than this package: it has no {NEWEST_FUNCTION}. {advice}")
    library.heed_last_error.restype = ctypes.c_char_p
    return library


_library = _load()


class _Scratch:
    """The memory that one call borrows from PyTorch, whose allocator knows about streams and captures."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.blocks: list[Tensor] = []
        self.error: BaseException | None = None


def _allocate(scratch: _Scratch, size: int, block: "ctypes._Pointer[ctypes.c_void_p]") -> None:
    try:
        scratch.blocks.append(torch.empty(size, dtype=torch.uint8, device=scratch.device))
        block[0] = scratch.blocks[-1].data_ptr()
    except BaseException as error:  # it cannot pass through C, so call() raises it
        scratch.error = error


_callback = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))(
    _allocate
)
ALLOCATE = ctypes.cast(_callback, ctypes.c_void_p).value
# CPU scratch comes from the system: Ctrl-C during a long kernel would be lost in a callback.
CPU_ALLOCATE = 0


def pack(tensors: Iterable[Tensor | None]) -> bytes:
    """Consecutive heed_tensor structs."""
    packed = []
    for x in tensors:
        if x is None:
            packed.append(_ABSENT)
        else:
            rank = x.dim()
            packed.append(
                _TENSOR_BY_RANK[rank].pack(x.data_ptr(), DTYPES[x.dtype], rank, *x.shape, *x.stride())
            )
    return b"".join(packed)


def call(name: str, device: torch.device, arguments: bytes) -> None:
    """Runs a kernel on the device's current stream."""
    function, scratch = getattr(_library, name), _Scratch(device)
    if device.type == "cpu":
        status = function(_CONTEXT.pack(CPU, 0, CPU_ALLOCATE, id(scratch)), arguments)
    else:
        with torch.cuda.device(device.index):
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            status = function(_CONTEXT.pack(device.index, stream, ALLOCATE, id(scratch)), arguments)
    scratch.blocks.clear()  # now, as a traceback would keep them
    if scratch.error is not None:
        raise scratch.error
    if status != 0:
        kind = {WRONG_ARGUMENT: ValueError, OUT_OF_MEMORY: MemoryError}.get(status, RuntimeError)
        raise kind(_library.heed_last_error().decode(errors="replace"))
