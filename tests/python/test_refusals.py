"""A wrong argument raises ValueError with its name and its value."""

import math
import re

import pytest
import torch

import heed

# What replaces a right argument, and the words that must follow the argument's name.
WRONG = [
    ("q", [[1.0]], "list"),
    ("q", torch.ones(2, 5, 8), "[2, 5, 8]"),
    ("q", torch.ones(2, 4, 5, 8, dtype=torch.float64), "float64"),
    ("k", None, "NoneType"),
    ("k", torch.ones(2, 4, 6, 8, dtype=torch.float16), "float16"),
    ("k", torch.ones(2, 4, 6, 7), "[2, 4, 6, 7]"),
    ("k", torch.ones(1, 4, 6, 8), "[1, 4, 6, 8]"),
    ("k", torch.ones(2, 3, 6, 8), "got 3"),
    ("k", torch.ones(2, 4, 6, 8, device="meta"), "meta"),
    ("v", torch.ones(2, 4, 7, 8), "[2, 4, 7, 8]"),
    ("v", torch.ones(2, 4, 2, 3, 8), "[2, 4, 2, 3, 8]"),
    ("v", torch.ones(2, 4, 6, 257), "257"),
    ("bias", torch.ones(5, 5), "[5, 5]"),
    ("bias", torch.ones(5, 6, dtype=torch.bool), "bool"),
    ("bias", torch.ones(5, 6, dtype=torch.bfloat16), "bfloat16"),
    ("bias", torch.ones([1] * 9), "[1, 1, 1, 1, 1, 1, 1, 1, 1]"),
    ("relative_bias", torch.ones(4, 6), "[4, 6]"),
    ("alibi_slopes", torch.ones(3), "[3]"),
    ("alibi_slopes", torch.ones(4, requires_grad=True), "requires_grad"),
    ("mask", torch.ones(5, 6), "float32"),
    ("mask", torch.ones(3, 5, 6, dtype=torch.bool), "[3, 5, 6]"),
    ("key_lengths", torch.ones(2), "float32"),
    ("key_lengths", [6, 6], "list"),
    ("key_lengths", torch.tensor([6]), "[1]"),
    ("documents", torch.zeros(2, 6, dtype=torch.int64), "5 and 6"),
    ("window", 3, "3"),
    ("window", (3, -1), "(3, -1)"),
    ("window", (1.5, 0), "(1.5, 0)"),
    ("window", (1, 2, 3), "(1, 2, 3)"),
    ("scale", "1", "'1'"),
    ("scale", math.nan, "nan"),
    ("softcap", 0, "0"),
    ("softcap", -1.0, "-1.0"),
    ("softcap", math.inf, "inf"),
    ("softcap", math.nan, "nan"),
    ("softcap", True, "True"),
    ("sinks", [0.0] * 4, "list"),
    ("sinks", torch.ones(2, 4), "[2, 4]"),
    ("sinks", torch.ones(4, dtype=torch.bfloat16), "bfloat16"),
    ("dropout", 1.0, "1.0"),
    ("dropout", -0.1, "-0.1"),
    ("dropout", math.nan, "nan"),
    ("dropout", None, "None"),
    ("seed", 0.5, "0.5"),
    ("seed", 2**64, str(2**64)),
]


def right_arguments(device):
    return {name: torch.ones(2, 4, 5 if name == "q" else 6, 8, device=device) for name in "qkv"}


@pytest.mark.parametrize(("name", "value", "words"), WRONG)
def test_wrong_argument(device, name, value, words):
    if torch.is_tensor(value) and not value.is_meta:
        value = value.to(device)
    with pytest.raises(ValueError, match=rf"\b{name}\b.*{re.escape(words)}"):
        heed.attention(**{**right_arguments(device), name: value})


def test_tensors_on_two_devices(gpu):
    with pytest.raises(ValueError, match="alibi_slopes must be on cuda:0, as q is, got cpu"):
        heed.attention(**right_arguments(gpu), alibi_slopes=heed.alibi_slopes(4))


@pytest.mark.parametrize("heads", [0, 2.0, True])
def test_wrong_count_of_slopes(heads):
    with pytest.raises(ValueError, match=f"heads.*{heads}"):
        heed.alibi_slopes(heads)


def test_no_second_derivative():
    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(heed.attention(x, x, x).sum(), x, create_graph=True)
