"""Supervised data, the converter for chats, LoRA and frozen weights, beside transformers and PyTorch."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from test_pretrained import ROOT, TRAIN, Folder, loaded, loss_of, save_tiny_model, transformers

load_file = pytest.importorskip("safetensors.torch").load_file
pytestmark = pytest.mark.skipif(not TRAIN.is_file(), reason="the trainer is not built; HEED_TRAIN names it")

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def scores_of(model, examples):
    """The loss and the accuracy over examples, each a list of (ids, whether they are labelled)."""
    logits, targets = [], []
    for example in examples:
        ids = torch.tensor([token for part, _ in example for token in part])
        is_labelled = torch.tensor([label for part, label in example for _ in part])
        logits.append(model(ids[None]).logits[0, :-1])
        targets.append(ids.masked_fill(~is_labelled, -100)[1:])
    logits, targets = torch.cat(logits), torch.cat(targets)
    count = (targets >= 0).sum().item()
    accuracy = (logits.argmax(-1) == targets).sum().item() / count
    return {"loss": functional.cross_entropy(logits, targets).item(), "accuracy": accuracy, "tokens": count}


def assert_scores(printed, expected):
    assert {name: json.loads(printed)[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen3_5"])
def test_packed_prompts_score_as_each_does_alone(tmp_path, device, name):
    train, tokenizer = Folder(tmp_path, device), save_tiny_model(name, tmp_path / "model")
    pairs = [
        {"prompt": "She said: " * (1 + i % 3), "completion": "walk" + " miles" * (i % 2)} for i in range(7)
    ]
    write_lines(tmp_path / "pairs.jsonl", pairs)
    examples = [
        [
            (tokenizer.encode(pair["prompt"]).ids, False),
            ([*tokenizer.encode(pair["completion"], add_special_tokens=False).ids, 0], True),
        ]
        for pair in pairs
    ]
    train(
        "base.yaml",
        "from=model",
        "path=pairs.jsonl",
        "validation=0",
        "steps=8",
        "lr=0.003",
        "warmup=0",
        "batch=2",
    )
    train("export", "run", "tuned", device=False)
    expected = scores_of(loaded(tmp_path / "tuned"), examples)
    assert 0 < expected["accuracy"] < 1
    assert_scores(train("eval", "run", "path=pairs.jsonl"), expected)


def refusal(folder, *words):
    done = subprocess.run([TRAIN, *words], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 2, done.stderr
    return done.stderr


def test_a_chat_gets_the_command_that_converts_it(tmp_path):
    pytest.importorskip("pyarrow")
    train = Folder(tmp_path)
    save_tiny_model("qwen3", tmp_path / "model")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "model/tokenizer.json"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "model")
    turns = [{"role": role, "content": "She said"} for role in ("user", "assistant") * 2]
    write_lines(
        tmp_path / "chats.jsonl",
        [{"messages": turns[:count]} for count in (2, 1, 4)]
        + [{"messages": [turns[0], {**turns[1], "weight": 0}]}],
    )
    assert (
        "chats.jsonl " in refusal(tmp_path, "eval", "model", "path=chats.jsonl").partition("heed-convert")[2]
    )

    command = [sys.executable, ROOT / "tools/convert.py", "chats.jsonl", "segments", "--chat", "model"]
    subprocess.run(command, cwd=tmp_path, check=True)
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    )
    turn = [(prompt, False), (tokenizer.encode("She said<|endoftext|>"), True)]
    assert_scores(
        train("eval", "model", "path=segments", "context=200"),
        scores_of(loaded(tmp_path / "model"), [turn, 2 * turn]),
    )


def test_examples_that_do_not_fit_are_named(tmp_path):
    Folder(tmp_path)
    pairs = [{"prompt": "a" * length, "completion": "b"} for length in (3, 30, 3, 40)]
    write_lines(tmp_path / "pairs.jsonl", pairs)
    (tmp_path / "empty.jsonl").touch()
    start = ["check", "base.yaml", "validation=0", "positions=rotary"]
    done = subprocess.run(
        [TRAIN, *start, "path=[empty.jsonl, pairs.jsonl]", "context=16"],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["data"]["train_contexts"] == 1
    assert all(words in done.stderr for words in (b"2 of 4 examples", b"record 2 of", b"context of 41"))
    assert "no example" in refusal(tmp_path, *start, "path=pairs.jsonl", "context=2")
    for second, words in (
        ({"text": "c"}, "only one kind"),
        ({"segments": [{"text": "c"}]}, "true or false"),
        ({"completion": "c"}, "neither a 'prompt'"),
        ({"question": "c"}, "neither a 'prompt'"),
        ({"prompt": "c", "completion": 4}, "completion that is not a string"),
    ):
        write_lines(tmp_path / "mixed.jsonl", [pairs[0], second])
        assert words in refusal(tmp_path, *start, "path=mixed.jsonl").partition("mixed.jsonl:2")[2]
    write_lines(tmp_path / "half.jsonl", [{"question": "a", "completion": "b"}])
    assert "neither a 'prompt'" in refusal(tmp_path, *start, "path=half.jsonl")


class Adapted(torch.nn.Module):
    def __init__(self, base, a, scale):
        super().__init__()
        self.base, self.scale = base, scale
        self.a, self.b = (
            torch.nn.Parameter(a.clone()),
            torch.nn.Parameter(torch.zeros(base.out_features, len(a))),
        )

    def forward(self, x):
        return self.base(x) + self.scale * x @ self.a.T @ self.b.T


ADAPTED = {
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def test_ten_lora_steps_follow_pytorch_and_export_merged(tmp_path, device):
    train, ids = Folder(tmp_path, device), torch.randint(400, (33,)).tolist()
    save_tiny_model("qwen3", tmp_path / "model")
    start = ["base.yaml", "from=model", train.shard("ids.bin", ids), "validation=0", "context=32", "batch=1"]
    start += ["lora=4", "lora_alpha=8", "warmup=0", "schedule=constant", "log_every=1"]
    train(*start, "steps=1", "lr=0")
    first, model = (
        load_file(tmp_path / "run/last/model.safetensors"),
        loaded(tmp_path / "model").requires_grad_(False),
    )
    assert all(".lora_" in name for name in first)
    for i, layer in enumerate(model.model.layers):
        for ours, theirs in ADAPTED.items():
            for name, a in zip(theirs, first[f"blocks.{i}.{ours}.lora_a"].split(4), strict=True):
                owner, _, own = name.partition(".")
                setattr(getattr(layer, owner), own, Adapted(layer.get_submodule(name), a, 2))
    adapters = [x for x in model.parameters() if x.requires_grad]
    optimizer, expected = torch.optim.AdamW(adapters, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1), []
    for _ in range(10):
        loss = loss_of(model, ids, 32)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    train(*start, "steps=10", "lr=0.01", "--overwrite")
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0] - 0.5
    train("export", "run", "merged", device=False)
    merged = loss_of(loaded(tmp_path / "merged"), ids, 32).item()
    assert json.loads(train("eval", "run", "path=ids.bin"))["loss"] == pytest.approx(merged, abs=1e-4)
    for change in ("lora=4", "lora=null", "lora=2", "lora_alpha=1"):  # None loses what the adapters learned.
        train(*start, "from=run", "dir=next", "--overwrite", "steps=1", "lr=0", change)
        assert json.loads(train("eval", "next", "path=ids.bin"))["loss"] == pytest.approx(merged, abs=1e-4)


def test_a_swapped_layer_trains_and_the_frozen_weights_are_written_once(tmp_path, device):
    train = Folder(tmp_path, device)
    save_tiny_model("qwen3", tmp_path / "model")
    start = [
        "base.yaml",
        "from=model",
        train.shard("ids.bin", torch.randint(400, (200,)).tolist()),
        "context=16",
    ]
    start += [
        "lora=2",
        "attention=[delta, flash]",
        "steps=6",
        "validate_every=2",
        "checkpoint_every=2",
        "batch=2",
    ]
    start += ["deterministic=true", "unfreeze=tokens", "freeze=blocks.0.attention.beta.*"]
    train(*start, "dir=straight")
    train(*start, "--stop-after", "3")
    inode = (tmp_path / "run/last/frozen.safetensors").stat().st_ino
    shutil.rmtree(tmp_path / "model")
    train(*start)
    trained = load_file(tmp_path / "run/last/model.safetensors")
    assert {"blocks.0.attention.log_rates", "tokens"} <= set(trained)
    assert "blocks.0.attention.beta.weight" not in trained
    assert "blocks.1.attention.qkv.weight" in load_file(tmp_path / "run/last/frozen.safetensors")
    assert (tmp_path / "run/last/frozen.safetensors").stat().st_ino == inode
    assert os.path.samefile(*(tmp_path / f"straight/{name}/frozen.safetensors" for name in ("last", "best")))
    assert all(
        torch.equal(x, trained[name])
        for name, x in load_file(tmp_path / "straight/last/model.safetensors").items()
    )
    shutil.copytree(tmp_path / "run/best", tmp_path / "moved")
    assert train("eval", "moved") == train("eval", "run")


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_a_swapped_layer_keeps_its_queries_keys_and_values_apart(tmp_path, kv_heads):
    train = Folder(tmp_path)
    save_tiny_model("qwen3", tmp_path / "model")
    start = ["base.yaml", train.shard("ids.bin", list(range(99))), "context=8", "steps=1", "lr=0"]
    train(*start, "from=model", f"attention=[{{kind: delta, kv_heads: {kv_heads}}}, flash]")
    train(*start, "from=run", "attention=flash", "dir=back")
    old = loaded(tmp_path / "model").model.layers[0].self_attn.state_dict()
    for part in ("weight", "bias"):
        q, k, v = (
            old[f"{name}_proj.{part}"].view(2, -1, 16, *old[f"k_proj.{part}"].shape[1:]) for name in "qkv"
        )
        shared = q if kv_heads == 4 else q.mean(1, keepdim=True)
        expected = {
            "run": [v.expand_as(q), k.expand_as(shared), shared],
            "back": [shared.expand_as(q), k, v],
        }
        for run, parts in expected.items():
            stored = load_file(tmp_path / run / "last/model.safetensors")[f"blocks.0.attention.qkv.{part}"]
            torch.testing.assert_close(stored, torch.cat([x.flatten(0, 2) for x in parts]))


def test_freeze_takes_patterns(tmp_path):
    train = Folder(tmp_path)
    start = [
        "base.yaml",
        train.shard("ids.bin", list(range(99))),
        "vocabulary=99",
        "context=8",
        "width=16",
        "layers=2",
    ]
    train(
        *start,
        "steps=1",
        "freeze=['blocks.*.mlp.*', tokens]",
        "unfreeze=blocks.1.*",
        "ema=0.9",
        "optimizer.name=muon",
    )
    frozen = set(load_file(tmp_path / "run/best/frozen.safetensors"))
    assert frozen == {"tokens"} | {
        f"blocks.0.mlp.{layer}.{part}" for layer in ("up", "down") for part in ("weight", "bias")
    }
    assert "matches no parameter" in refusal(tmp_path, "check", *start, "freeze=mlp")
    assert "no parameter to train" in refusal(tmp_path, "check", *start, "freeze='*'", "dir=other")
    assert "model.from" in refusal(tmp_path, "check", *start, "lora=4")


def test_the_converter_keeps_the_columns_of_prompts(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(
        pa.table({"prompt": ["a", None], "completion": ["b", "c"], "id": [1, 2]}), tmp_path / "x.parquet"
    )
    subprocess.run([sys.executable, ROOT / "tools/convert.py", "x.parquet", "out"], cwd=tmp_path, check=True)
    assert (tmp_path / "out/x.jsonl").read_text() == '{"prompt": "a", "completion": "b"}\n'
