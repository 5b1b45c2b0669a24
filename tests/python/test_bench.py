"""The benchmarks' checks and reports. Nothing here depends on a time."""

import dataclasses
import functools
import json
import math
import os
import sys

import pytest
import torch

if torch.__version__ < "2.6":
    pytest.skip("the benchmarks need PyTorch 2.6", allow_module_level=True)

from bench import (
    attention,
    everyday,
    gated,
    lightning,
    neighborhood,
    report,
    softmax,
    step,
    sweep,
    tables,
    timing,
    twin,
    workers,
)

TINY = {name: case.shrunk(64) for name, case in softmax.CASES.items()}
TINY |= {name: case.shrunk(256) for name, case in everyday.CASES.items()}
TINY["e22"] = everyday.Everyday(1, 1, 1, 300, 300, 16, mask="blocks")
TINY |= {name: lightning.CASES[name].shrunk(16) for name in ("l1-fp32", "l2")}
TINY |= {name: gated.CASES[name].shrunk(64) for name in ("g1", "g4")}
TINY |= {name: neighborhood.CASES[name].shrunk(16) for name in ("n2", "n4-pair")}
TINY["n4-bias"] = dataclasses.replace(neighborhood.CASES["n4-bias"], grid=(5, 6, 8), heads=2)


@pytest.mark.parametrize("name", TINY)
def test_heed_passes_the_check_and_a_fault_does_not(name):
    call = attention.prepare(TINY[name], "heed", "cpu")
    assert all(share <= 1 for share in attention.check(TINY[name], "heed", call).values())
    if getattr(TINY[name], "dropout", 0):
        return  # which is a fault to errors() in any case
    faulty = attention.Call(call.inputs, lambda: 1.01 * call.forward(), call.d_out)
    assert all(share > 1 for share in attention.errors(TINY[name], faulty).values())


def test_peers_that_cannot_run_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert attention.measure(TINY["f1"], "flash-attn-4", "cpu")["status"] == "missing"
    assert attention.measure(TINY["f1"], "flash-attn", "cpu")["status"] == "missing"
    assert attention.measure(TINY["f1"], "sdpa-cudnn", "cpu")["status"] == "refused"
    assert attention.measure(TINY["f1"], "sdpa-flash", "cpu")["status"] == "ok"
    assert attention.measure(TINY["l2"], "fla-chunk", "cpu")["status"] == "refused"


@pytest.mark.parametrize("name", [name for name in everyday.CASES if name != "e21"])
def test_sdpa_is_given_the_same_call_and_the_floor_counts_its_pairs(name):
    case = dataclasses.replace(TINY[name], dropout=0)
    inputs = case.inputs(torch.float32)
    out = everyday._sdpa(torch.nn.attention.SDPBackend.MATH, case, inputs)()
    torch.testing.assert_close(out, case.definition(inputs))
    assert case.seen_pairs() == case.dense_mask(inputs).expand(case.batch, 1, case.queries, case.keys).sum()


def test_the_sweep_draws_every_option_and_repeats_its_seed():
    cases = [sweep.draw(1, index) for index in range(300)]
    for field in dataclasses.fields(everyday.Everyday):
        assert field.name == "softcap" or len({getattr(case, field.name) for case in cases}) > 1, field.name
    assert cases[7] == sweep.draw(1, 7) != sweep.draw(2, 7)


def test_the_sweep_records_each_call_and_prints_the_worst_first(tmp_path, monkeypatch, capsys):
    output = tmp_path / "sweep.json"
    monkeypatch.setattr(sys, "argv", ["sweep", "--cpu", "--calls=12", "--shrink=64", f"--output={output}"])
    assert sweep.main() == 0
    calls = json.loads(output.read_text())["calls"]
    assert [call["index"] for call in calls] == list(range(12))
    *rows, total = capsys.readouterr().out.splitlines()
    ratios = sorted(call["ratio"] for call in calls if call["ratio"])
    assert [row.partition("×")[0].strip() for row in rows] == [f"{ratio:.2f}" for ratio in ratios]
    assert total.startswith(f"12 calls, {len(ratios)} of them timed beside SDPA: median")


def test_the_flex_peer_has_the_right_neighborhoods():
    case = dataclasses.replace(TINY["n2"], grid=(8, 12), window=(3, 4), flex_tile=(2, 4))
    inputs = case.inputs(torch.float32)
    places, sees = neighborhood.in_tiles(case, inputs["places"])
    tokens = torch.arange(96)
    mask = sees(None, None, tokens[:, None], tokens)
    out = torch.nn.functional.scaled_dot_product_attention(*(inputs[name] for name in "qkv"), mask)
    torch.testing.assert_close(out, case.definition({**inputs, "places": places}))


@pytest.mark.parametrize(
    ("name", "floor"),
    {
        "f1": 1.33,
        "f2": 0.25,
        "f3": 5.34,
        "b1": 0.76,
        "b4": 0.2,
        "e1": 5.34,
        "e12": 0.169,
        "e19": 0.177,
        "l2": 0.49,
        "l3": 1.95,
        "n1": 0.67,
        "n5": 2.13,
    }.items(),
)
def test_floors_on_an_h100(name, floor):
    operations, traffic = attention.CASES[name].needed_work()["ms"]
    assert max(operations / 721e9, traffic / 3.03e9) == pytest.approx(floor, rel=0.02)


@pytest.mark.parametrize("name", ["t1", "t4", "t7"])
def test_a_steps_floor_counts_the_twins_products(name):
    from torch.utils.flop_counter import FlopCounterMode

    setting = step.CASES[name].setting
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model, batch = twin.model_and_batch(setting)
        model(*batch).backward()
    counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
    causal_attention = 7 * setting.layers * setting.batch * setting.context**2 * setting.width
    products = counts["aten.mm"] + counts.get("aten.addmm", 0)
    assert step.CASES[name].needed_work()["ms"][0] == products + causal_attention


@pytest.mark.parametrize(("loss", "is_right"), [(4.2, True), (0.0, False), (9.0, False), (math.nan, False)])
def test_a_step_needs_a_sensible_loss(loss, is_right):
    assert (step.check_losses([4.2, loss], step.CASES["t2"].setting) is None) == is_right


def test_tritons_tuning_can_be_forgotten():
    triton = pytest.importorskip("triton")
    tuner = triton.autotune([triton.Config({})], key=[])(triton.jit(_kernel))
    tuner.cache["shape"] = tuner.configs[0]
    timing.forget_tuning()
    assert not tuner.cache


def _kernel():
    pass


def test_a_failing_job_loses_no_other(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    ok, dies, raises = (
        functools.partial(dict, status="ok"),
        functools.partial(os._exit, 1),
        functools.partial(int, "x"),
    )
    jobs = [workers.Job("case", "peer", "shared", work) for work in (dies, ok, raises, ok)]
    jobs.append(workers.Job("case", "peer", "own", ok, warm_up=raises))
    statuses = [result["status"] for _, result in workers.run(jobs, patience=60)]
    assert statuses == ["failed", "ok", "failed", "ok", "failed"]


def stored(folder, name, device, cases, **facts):
    """A run in which each contender has a time or a status."""

    def result(value):
        return {"status": value} if isinstance(value, str) else {"status": "ok", "ms": value}

    cases = {
        case: {
            "description": f"shape of {case}",
            "floor": {"ms": 1.0},
            "results": {contender: result(value) for contender, value in results.items()},
        }
        for case, results in cases.items()
    }
    record = {"benchmark": "attention", "device": device, "torch": "2", "date": name, "cases": cases}
    (folder / f"{name}.json").write_text(json.dumps(record | facts))


def reported(folder, monkeypatch, page="", readme=""):
    pytest.importorskip("matplotlib")
    files = {"page": folder / "page.md", "readme": folder / "readme.md"}
    files["page"].write_text(page)
    files["readme"].write_text(readme)
    arguments = [f"--{option}={path}" for option, path in {"results": folder, **files}.items()]
    monkeypatch.setattr(sys, "argv", ["report", *arguments])
    report.main()
    return [path.read_text(encoding="utf-8") for path in files.values()]


def test_the_report_shows_losses_and_replaces_only_its_sections(tmp_path, monkeypatch):
    cases = {
        "f1": {"heed": 2.0, "sdpa-cudnn": 9.0, "flex": 3.0, "sdpa-flash": "refused"},
        "f2": {"heed": 2.0, "sdpa-cudnn": 1.0},
        "l-4k": {"heed": 2.0},
    }
    stored(tmp_path, "2026-01-01", "NVIDIA H200", cases)
    stale = "above\n<!-- begin summary -->\nstale\n<!-- end summary -->\nbelow\n"
    page, readme = reported(tmp_path, monkeypatch, stale)
    assert page.startswith("above\n<!-- begin summary -->\n![")
    assert "| f1 | shape of f1 | H200 | FlexAttention | 1.50× |\n" in page
    assert "| f2 | shape of f2 | H200 | cuDNN | **0.50×** |\n<!-- end summary -->\nbelow\n" in page
    assert "| f1 | shape of f1 | 2.00 | 9.00 | 3.00 | refused | 1.50× | 2.00× |" in page
    assert "| l-4k | shape of l-4k | 2.00 | 2.00× |" in page
    assert "| 2 | 0.50× to 1.50× | FlexAttention, cuDNN | H200 |" in readme
    assert "0.50× cuDNN" in (tmp_path / "speed-up.svg").read_text(encoding="utf-8")


def test_the_newest_run_counts_and_the_peers_that_it_lacks_are_marked(tmp_path, monkeypatch):
    old = {"f1": {"heed": 9.0, "flash-attn-4": 3.0, "sdpa-cudnn": 1.0}, "l1": {"heed": 9.0, "fla-fused": 1.0}}
    stored(tmp_path, "2026-01-01", "NVIDIA H100 80GB HBM3", old, versions={"flash-attn-4": "4.1"})
    new = {
        "f1": {"heed": 2.0, "flash-attn-4": "missing", "sdpa-cudnn": 5.0, "sdpa-flash": 8.0},
        "l1": {"heed": 2.0, "fla-chunk": 6.0},
    }
    stored(tmp_path, "2026-01-02", "NVIDIA H200", new)
    stored(tmp_path, "2026-01-03", "NVIDIA H200", {"f1": {"heed": 4.0}}, limits="HEED_MAX_ARCH=80")
    stored(tmp_path, "2026-01-04", "2 cores of a CPU", {"f1": {"heed": 70.0}})
    page, _ = reported(tmp_path, monkeypatch)
    assert (
        "| f1 | shape of f1 | H200 | FlashAttention-4, recorded: flash-attn-4 4.1 on H100 | 1.50× |" in page
    )
    assert "| l1 | shape of l1 | H200 | FLA | 3.00× |" in page
    assert "| f1 | shape of f1 | H200 | FlashAttention-2, recorded: PyTorch 2 on H200 | 2.00× |" in page
    assert "| f1 | shape of f1 | 70.00 | 70.00× |" in page
    assert "9.00" not in page


def test_the_report_lists_a_sweeps_slow_calls(tmp_path, monkeypatch):
    calls = [
        {"index": index, "description": "a call", "status": "ok", "ratio": ratio}
        for index, ratio in enumerate((3.0, 0.5, 2.0))
    ]
    stored(tmp_path, "2026-01-01", "a GPU", {"f1": {"heed": 2.0}})
    stored(tmp_path, "2026-01-02", "a GPU", {}, benchmark="sweep", seed=1, calls=calls)
    page, _ = reported(tmp_path, monkeypatch)
    assert "The median speed-up is 2.00×, and 1 are below 0.9×." in page
    assert "| --- |\n| 1 | a call | 0.50× |\n<!-- end sweep -->" in page


def test_every_peer_has_a_title():
    peers = {name for case in attention.CASES.values() for name in case.contenders()}
    assert peers | {peer for case in step.CASES.values() for peer in case.peers} <= {"heed", *tables.PEERS}
