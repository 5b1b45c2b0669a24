"""heed.scaled_dot_product_attention beside PyTorch's, and transformers' models beside their eager selves."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import heed
from oracle import largest_error, size


def assert_close(found, expected, where=None):
    for x, right in zip(found, expected, strict=True):
        assert x.shape == right.shape, where
        assert largest_error(x, right) <= 1e-4 * size(right), where


def pytorchs(*inputs, **options):
    """Its fused GPU kernels refuse some broadcast masks, and take a row of the lowest float for hidden."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*inputs, **options)


def random_call(dice, device):
    leading = [dice.randint(1, 3) for _ in range(dice.choice([0, 1, 2, 2, 2, 3]))]
    queries, keys, dim, value_dim = (dice.randint(1, most) for most in (40, 40, 20, 20))

    def broadcast(shape):
        return [1 if dice.random() < 0.3 else length for length in shape]

    options = {"scale": dice.choice([None, 0.3])}
    of_keys = broadcast(leading)
    if leading and torch.__version__ >= "2.5" and dice.random() < 0.3:
        options["enable_gqa"], leading[-1] = True, 2 * leading[-1]
    shapes = [(*leading, queries, dim), (*of_keys, keys, dim), (*of_keys, keys, value_dim)]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    kind = dice.choice(["none", "causal", "causal", "boolean", "float", "lowest"])
    noise = torch.randn(broadcast([*leading, queries, keys])[dice.randint(0, len(leading)) :], device=device)
    seen = noise > -0.5
    seen[..., 0] = True
    if kind == "float":
        inputs.append(noise)
    elif kind in ("boolean", "lowest"):
        options["attn_mask"] = seen if kind == "boolean" else ~seen * torch.finfo(torch.float32).min
    return inputs, {**options, "is_causal": kind == "causal"}


def test_a_sweep_agrees_with_pytorch(device):
    def results(function, inputs, options):
        leaves = [x.clone().requires_grad_() for x in inputs]
        out = function(*leaves, **options)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    for seed in range(300):
        inputs, options = random_call(random.Random(seed), device)
        found = results(heed.scaled_dot_product_attention, inputs, options)
        assert_close(found, results(pytorchs, inputs, options), seed)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_the_lowest_float_is_the_mean_of_the_values(device, low):
    q, k, v = (torch.randn(1, 2, 5, 8, device=device, requires_grad=True) for _ in range(3))
    mask = torch.zeros(5, 5, device=device).index_fill(0, torch.tensor(1, device=device), low)
    out = heed.scaled_dot_product_attention(q, k, v, mask)
    assert_close([out], [pytorchs(q, k, v, mask)])
    assert_close(torch.autograd.grad(out[:, :, 1].sum(), v), [torch.full_like(v, 0.2)])


def test_what_it_cannot_honour_is_refused():
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        heed.scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="float64"):
        heed.scaled_dot_product_attention(q.double(), q.double(), q.double())
    bias = pytest.importorskip("torch.nn.attention.bias")
    with pytest.raises(ValueError, match="CausalBias"):
        heed.scaled_dot_product_attention(q, q, q, bias.causal_lower_right(5, 5))


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
WINDOWED = {**TEXT, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": TEXT,
    "qwen3": TEXT,
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gemma3_text": WINDOWED,
    "gpt_oss": {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def twins(kind, family, device, **sizes):
    """The same model with heed's attention and with its own."""
    transformers = pytest.importorskip("transformers", minversion="4.56")
    heed.register_transformers()
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    models = [
        getattr(transformers, kind)
        .from_config(copy.deepcopy(config), attn_implementation=name)
        .to(device)
        .eval()
        for name in ("heed", "eager")
    ]
    models[0].load_state_dict(models[1].state_dict())
    return models


def assert_alike(models, rows=slice(None), **inputs):
    def results(model):
        out = model(**inputs)[0][rows]
        gradients = torch.autograd.grad(out.sin().sum(), list(model.parameters()), allow_unused=True)
        return out, *(x for x in gradients if x is not None)

    assert_close(*map(results, models))


def padding(device):
    """None, on the left and on the right."""
    return torch.tensor([[1] * 12, [0] * 4 + [1] * 8, [1] * 9 + [0] * 3], device=device)


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_with_padding_and_packing(device, family):
    models = twins("AutoModelForCausalLM", family, device, **DECODERS[family])
    tokens, mask = torch.randint(1, 50, (3, 12), device=device), padding(device)
    assert_alike(models, input_ids=tokens)
    assert_alike(models, mask.bool(), input_ids=tokens, attention_mask=mask)
    apart = torch.cat([models[1](part).logits for part in tokens[:1].split(7, 1)], 1)
    positions = torch.arange(12, device=device)[None] % 7
    assert_alike(models, input_ids=tokens[:1], position_ids=positions, use_cache=False)
    starts = torch.tensor([0, 7, 12], device=device, dtype=torch.int32)
    assert_close([models[0](tokens[:1], position_ids=positions, cu_seq_lens_q=starts).logits], [apart])


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_decoder_generates_from_its_cache(device, family, cache):
    models = twins("AutoModelForCausalLM", family, device, **DECODERS[family])
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    tokens = torch.randint(1, 50, (2, 12), device=device)
    for ids, mask in ((tokens, padding(device)[:2]), (tokens[:, :3], torch.ones_like(tokens[:, :3]))):
        assert_close(*(model.generate(ids, attention_mask=mask, **options).logits for model in models))


def test_encoders_and_a_position_bias(device):
    tokens, mask = torch.randint(1, 50, (3, 12), device=device), padding(device)
    bert = twins("AutoModel", "bert", device, vocab_size=50, **SIZES)
    assert_alike(bert, input_ids=tokens)
    assert_alike(bert, input_ids=tokens, attention_mask=mask)
    vit = twins("AutoModel", "vit", device, image_size=8, patch_size=2, **SIZES)
    assert_alike(vit, pixel_values=torch.randn(2, 3, 8, 8, device=device))
    t5 = twins("AutoModel", "t5", device, vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    assert_alike(t5, input_ids=tokens, attention_mask=mask, decoder_input_ids=tokens[:, :5])


def test_the_weights_come_when_asked_for(device):
    tokens = torch.randint(1, 50, (2, 12), device=device)
    models = twins("AutoModelForCausalLM", "llama", device, **TEXT)
    assert_close(*(model(tokens, output_attentions=True).attentions for model in models))


def test_a_model_with_its_own_attention_is_refused():
    with pytest.raises(ValueError, match="eager"):
        twins("AutoModel", "bloom", "cpu", vocab_size=50)[0](torch.ones(1, 4, dtype=torch.long))
