"""heed among PyTorch's own features."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import heed
from oracle import leaves, naive

needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.4", reason="PyTorch is older than 2.4")


def packed(device, length=24, dtype=torch.float32):
    """q, k and v as a model has them: [B, L, 3, H, D]."""
    return leaves(device, (2, length, 3, 4, 16), dtype=dtype)[0]


def attend(x, **options):
    return heed.attention(*x.permute(2, 0, 3, 1, 4), **options)


def with_gradients(function, *inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), inputs)


@needs_recent_torch
@pytest.mark.parametrize("biased", [False, True])
def test_opcheck(device, biased):
    q, k, v = (x.detach().requires_grad_() for x in packed(device).permute(2, 0, 3, 1, 4))
    bias, table = leaves(device, (4, 24, 24), (4, 9)) if biased else (None, None)
    state = torch.tensor([5, 0, 0], device=device) if biased else None
    call = (
        q,
        k,
        v,
        bias,
        table,
        None,
        None,
        None,
        None,
        state,
        True,
        -1,
        -1,
        None,
        0.25 * biased,
        True,
        True,
    )
    torch.library.opcheck(torch.ops.heed.attention.default, call)

    call = tuple(x.detach() if torch.is_tensor(x) else x for x in call)
    out, lse = torch.ops.heed.attention(*call)
    gradients = torch.randn_like(out), torch.randn_like(lse) if biased else None
    wanted = [True, not biased, True, biased, biased]
    torch.library.opcheck(torch.ops.heed.attention_backward.default, (wanted, *gradients, out, lse, *call))


@needs_recent_torch
def test_one_compiled_graph_serves_every_length(device):
    def layer(x, table):
        out, lse = attend(x, relative_bias=table, causal=True, window=(9, None), scale=0.3, return_lse=True)
        return (out * lse[..., None]).transpose(1, 2).flatten(2)

    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    # On the CPU Inductor would spend most of a minute in the C++ compiler.
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    compilations = []
    for length in (24, 37, 130):
        inputs = packed(device, length), *leaves(device, (4, 9))
        torch.testing.assert_close(
            with_gradients(compiled, *inputs), with_gradients(layer, *inputs), atol=1e-3, rtol=1e-4
        )
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[-1] > 0


@needs_recent_torch
def test_a_window_that_follows_from_a_shape_needs_one_compilation(device):
    def layer(x):
        side = x.shape[2] // 4
        scores = heed.neighborhood_qk(x, x, side)
        near = heed.neighborhood_attention(x, x, x, side) + heed.neighborhood_av(scores.softmax(-1), x, side)
        return heed.attention(x, x, x, window=(side, side + 1)) + near

    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    compilations = []  # Some versions of PyTorch count the first call twice.
    for length in (24, 37, 50):
        inputs = leaves(device, (2, 4, length, 16))
        torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[-1] > 0


@needs_recent_torch
def test_every_argument_compiles(device):
    def layer(x, bias, mask, lengths, ids, seed):
        grid = x.unflatten(2, (4, 6))
        patterns = {"mask": mask, "key_lengths": lengths, "documents": ids}
        with torch.autocast(device, torch.bfloat16):
            slopes = heed.alibi_slopes(4, device=device)
            return heed.attention(
                grid,
                x,
                x,
                bias=bias,
                alibi_slopes=slopes,
                **patterns,
                dropout=0.5,
                seed=seed,
                return_weights=True,
            )

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    lengths, ids = torch.tensor([24, 20], device=device), torch.arange(24, device=device).expand(2, 24) // 9
    inputs = *leaves(device, (2, 4, 24, 16), (24, 24)), torch.rand(24, 24, device=device) < 0.9, lengths, ids
    for seed in (3, 4):
        torch.testing.assert_close(compiled(*inputs, seed), layer(*inputs, seed))
    assert not torch.equal(compiled(*inputs, None)[0], compiled(*inputs, None)[0])


@needs_recent_torch
@pytest.mark.parametrize("dynamic", [False, True])
def test_softcap_and_sinks_compile_under_autocast(device, dynamic):
    def layer(x, sinks, softcap):
        with torch.autocast(device, torch.bfloat16):
            near = heed.neighborhood_attention(x, x, x, 11, softcap=softcap)
            return heed.attention(x, near, x, softcap=softcap, sinks=sinks.half(), deterministic=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    inputs = leaves(device, (2, 4, 24, 16), (4,))
    for softcap in (2.0, 30.0):
        found, right = (with_gradients(partial(f, softcap=softcap), *inputs) for f in (compiled, layer))
        assert found[0].dtype == torch.bfloat16
        torch.testing.assert_close(found, right)


def test_autocast(device):
    q, k, v, bias = leaves(device, *[(2, 4, 24, 16)] * 3, (24, 24))
    with torch.autocast(device, torch.bfloat16):
        out = heed.attention(q, k.bfloat16(), v, bias=bias)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, heed.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), bias=bias))
    assert all(x.dtype == torch.float32 for x in torch.autograd.grad(out.sum(), (q, k, v, bias)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, reentrant):
    def layer(x):
        return attend(x, dropout=0.5, deterministic=True)

    x, gradients = packed(device, dtype=torch.bfloat16), []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        run(x).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_inference_mode_and_meta_tensors(device):
    x = packed(device)
    with torch.inference_mode():
        out = attend(x)
    assert torch.equal(out, attend(x))
    assert attend(x.to("meta")).shape == out.shape


def test_views_reach_the_kernel_in_place(device, monkeypatch):
    addresses, pack = [], heed._library.pack

    def recording_pack(tensors):
        addresses.extend(x.data_ptr() for x in tensors if x is not None)
        return pack(tensors)

    monkeypatch.setattr(heed._library, "pack", recording_pack)
    x = packed(device)
    assert attend(x).transpose(1, 2).is_contiguous()
    assert {x[:, :, i].data_ptr() for i in range(3)} <= set(addresses)


def test_views_cost_no_memory(gpu):
    x = packed(gpu, 4096, torch.bfloat16)
    out = attend(x, causal=True)
    torch.cuda.reset_peak_memory_stats()
    attend(x, causal=True)
    assert (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        < 2 * out.numel() * out.element_size()
    )


def test_work_goes_to_the_current_stream(gpu):
    source = packed(gpu)
    right = naive(*source.permute(2, 0, 3, 1, 4))[0]
    x = torch.zeros_like(source)
    attend(x)  # loading a kernel waits for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on another stream the kernel would now read zeros
        out = attend(x.copy_(source))
    torch.cuda.synchronize()
    torch.testing.assert_close(out, right, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"dropout": 0.2, "seed": 1}, {"dropout": 0.2}], ids=str)
def test_cuda_graph(gpu, dtype, options):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = packed(gpu, 128, dtype)

        def step():
            results = with_gradients(lambda x: attend(x, causal=True, deterministic=True, **options), x)
            return [result.detach() for result in results]

        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        x.detach().normal_()
        graph.replay()
        first = [result.clone() for result in captured]
        graph.replay()
        if options.keys() == {"dropout"}:
            assert not torch.equal(first[0], captured[0])
        else:
            torch.testing.assert_close(captured, step(), atol=0, rtol=0)
    torch.cuda.synchronize()


class Smoothed(torch.utils.data.Dataset):
    """Its workers use the CPU kernels themselves. The label is the sign of the example's mean."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        x = torch.randn(1, 2, 130, 8, generator=torch.Generator().manual_seed(index)) + (index % 2 - 0.5)
        out = heed.attention(x, x, x)
        torch.testing.assert_close(out, naive(x, x, x)[0], atol=1e-4, rtol=0)
        return out[0], index % 2


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_training_and_validation_with_forked_workers(device):
    gc.collect()  # a child cannot free the CUDA objects that earlier tests left
    Smoothed()[0]  # the parent's threads now exist, and its children will lack them
    loader = torch.utils.data.DataLoader(
        Smoothed(), 4, num_workers=4, multiprocessing_context="fork", timeout=60
    )
    model = torch.nn.Linear(8, 24, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def loss(x, labels, dropout):
        out = heed.attention(*model(x.to(device)).chunk(3, -1), dropout=dropout)
        return torch.nn.functional.cross_entropy(out.mean((1, 2)), labels.to(device))

    validation = []
    for _ in range(5):
        for batch in loader:
            optimizer.zero_grad()
            loss(*batch, dropout=0.1).backward()
            optimizer.step()
        with torch.no_grad():
            validation.append(sum(loss(*batch, dropout=0.0).item() for batch in loader))
    assert validation[-1] < validation[0] / 2
