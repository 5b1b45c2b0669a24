"""heed.attention under the conventions of PyTorch's SDPA and of transformers."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from heed._arguments import FLOATS, check_tensor, refusal
from heed._attention import attention

# Some models give these to a kernel that they do not know, in place of a mask or of keys.
_NOT_HONOURED = ("indices", "block_indices", "head_mask", "cache")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, with its arguments and its meaning.

    The tensors have any leading axes, which broadcast. A boolean attn_mask is True where a key is seen, and
    a float one is added to the scores. Under is_causal query i sees the keys up to i, whatever their count.
    """
    out: Tensor = _attend(query, key, value, attn_mask, is_causal, enable_gqa, scale=scale, dropout=dropout_p)
    return out


def register_transformers() -> None:
    """Lets a model of the transformers library take attn_implementation="heed"."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("heed", _transformers_attention)
    # Without a mask function of this name, the attention would be told nothing of padding.
    AttentionMaskInterface.register("heed", _transformers_mask)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool, **options: Any
) -> Any:
    for name, x in (("query", q), ("key", k), ("value", v)):
        check_tensor(name, x, FLOATS, q)
        if x.is_nested or x.dim() < 2 + grouped:
            raise refusal(name, "be a plain tensor of [..., heads, length, dim]", f"{x.dim()} axes")
    if grouped and k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    try:
        of_keys = [(*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in (k, v)]
        leading = list(torch.broadcast_shapes(q.shape[:-2], *of_keys))
    except RuntimeError:
        rule = "broadcast with query's leading axes, unless enable_gqa lets them have fewer heads"
        raise refusal("key and value", rule, [list(x.shape) for x in (q, k, v)]) from None
    batch, heads = [1, *leading[:-1]], leading[-1] if leading else 1
    queries, keys = q.shape[-2], k.shape[-2]

    def with_four_axes(x: Tensor, own_heads: int) -> Tensor:
        return x.expand(*batch, own_heads, *x.shape[-2:]).reshape(math.prod(batch), own_heads, *x.shape[-2:])

    key_heads = k.shape[-3] if grouped else heads
    q, k, v = with_four_axes(q, heads), with_four_axes(k, key_heads), with_four_axes(v, key_heads)
    if mask is not None:
        check_tensor("attn_mask", mask, (torch.bool, *FLOATS), q)
        if hasattr(mask, "variant"):  # It holds no elements.
            raise refusal("attn_mask", "be a plain tensor (heed.attention has causal=True)", "a CausalBias")
        mask = mask[(None,) * (4 - mask.dim())]
        if len(leading) > 2 or mask.dim() > 4:
            mask = with_four_axes(mask, mask.shape[-3])
        if causal:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
            mask, causal = torch.where(seen, mask, False if mask.dtype == torch.bool else -math.inf), False
        if mask.dtype == torch.bool:
            options["mask"] = mask
        elif keys > 0:
            q, options["bias"] = _with_digits(q, mask)
    if causal and queries > keys:
        options["window"] = (None, queries - keys)
    elif causal:
        k, v, options["causal"] = k[:, :, :queries], v[:, :, :queries], True

    result = attention(q, k, v, **options)
    if not isinstance(result, tuple):
        return result.reshape(*leading, *result.shape[2:])
    return result[0], torch.nn.functional.pad(result[1], (0, keys - k.shape[2]))


def _with_digits(q: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Raises a row whose whole bias is far below 0, which would leave its log-sum-exp no digits.

    Below about -1e8, PyTorch rounds the scores away, so there the query counts as 0.
    """
    highest = bias.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return q.masked_fill(highest.float() < -1e8, 0), bias - highest.masked_fill(highest > -100, 0)


def _transformers_mask(*arguments: Any, **options: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    config = type(options.get("config"))
    models = sys.modules.get(config.__module__.replace(".configuration_", ".modeling_"))
    if ".configuration_" in config.__module__ and models and not hasattr(models, "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(
            f"the models of {config.__name__} have their own attention, which would misread heed's masks; "
            'use attn_implementation="eager"'
        )
    return sdpa_mask(*arguments, **options)


def _transformers_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    for name in _NOT_HONOURED:
        if given.get(name) is not None:
            raise ValueError(f'heed cannot honour `{name}`; use attn_implementation="eager"')
    # A mask holds everything, the sliding window included. There is none where plain attention will do.
    is_causal = getattr(module, "is_causal", None) if given.get("is_causal") is None else given["is_causal"]
    if is_causal is None and attention_mask is None:
        raise ValueError(
            f'{type(module).__name__} does not say whether it is causal; use attn_implementation="eager"'
        )
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if (bias := given.get("position_bias")) is not None:
        is_boolean = mask is not None and mask.dtype == torch.bool
        mask = bias if mask is None else torch.where(mask, bias, -math.inf) if is_boolean else bias + mask
    documents = None
    if (starts := given.get("cu_seq_lens_q")) is not None:
        if query.shape[0] != 1 or query.shape[2] != key.shape[2]:
            raise ValueError("heed honours cu_seq_lens_q only for one packed row, with no cached keys")
        documents = torch.bucketize(torch.arange(key.shape[2], device=starts.device), starts, right=True)[
            None
        ]

    wants_weights = bool(given.get("output_attentions"))
    options = {
        "scale": given.get("scaling"),
        "dropout": given.get("dropout") or 0.0,
        "softcap": given.get("softcap"),
        "sinks": given.get("sinks") if given.get("s_aux") is None else given["s_aux"],
        "documents": documents,
        "return_weights": wants_weights,
    }
    result = _attend(query, key, value, mask, causal, True, **options)
    out, weights = result if wants_weights else (result, None)
    return out.transpose(1, 2).contiguous(), weights
