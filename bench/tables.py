"""The benchmarks' results as Markdown. A ratio is another's time over heed's, so above 1 heed is faster."""

import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

Json = dict[str, Any]
CLOSE_ENOUGH = 0.9


class Peer(NamedTuple):
    title: str
    package: str = "torch"  # on PyPI


PEERS = {
    "compiled": Peer("torch.compile"),
    "eager": Peer("eager PyTorch"),
    "sdpa-cudnn": Peer("cuDNN"),
    "sdpa-flash": Peer("FlashAttention-2"),
    "sdpa-efficient": Peer("SDPA efficient"),
    "flex": Peer("FlexAttention"),
    "flash-attn": Peer("flash-attn", "flash-attn"),
    "flash-attn-4": Peer("FlashAttention-4", "flash-attn-4"),
    "fla-chunk": Peer("FLA", "fla-core"),
    "fla-fused": Peer("FLA", "fla-core"),
    "flash-qla": Peer("FlashQLA", "flash-qla"),
    "lightning-2": Peer("Lightning-2", "lightning-attn"),
    "natten": Peer("NATTEN", "natten"),
}


def best_peer(results: Json, key: str) -> str | None:
    timed = [name for name, result in results.items() if name != "heed" and key in result]
    return min(timed, key=lambda name: results[name][key], default=None)


def speed_up(results: Json, key: str) -> float | None:
    best = best_peer(results, key)
    return results[best][key] / results["heed"][key] if best and key in results["heed"] else None


class Row(NamedTuple):
    """A case, and the run that timed heed on it."""

    name: str
    case: Json
    record: Json

    @property
    def peer(self) -> str:
        return best_peer(self.case["results"], "ms") or ""

    @property
    def speed_up(self) -> float:
        """0 if heed or every peer lacks a time."""
        return speed_up(self.case["results"], "ms") or 0

    @property
    def is_recorded(self) -> bool:
        return "recorded" in self.case["results"][self.peer]


def rows_of(record: Json) -> list[Row]:
    return [Row(name, case, record) for name, case in record["cases"].items() if "results" in case]


def card(record: Json) -> str:
    """Such as H100, for "NVIDIA H100 80GB HBM3"."""
    return str(record["device"].removeprefix("NVIDIA ").partition(" 80GB")[0])


def milliseconds(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 2 if value >= 1 else 3}f}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _time(result: Json | None, key: str) -> str:
    if result is None or (key not in result and (result["status"] == "ok" or "ms" in result)):
        return ""
    if key not in result:
        return str(result["status"])
    marks = "†" * ("recorded" in result) + ("" if result["status"] == "ok" else f" ({result['status']})")
    return milliseconds(result[key]) + marks


def _memory(result: Json | None) -> str:
    return f"{result['peak_bytes'] / 2**30:.2f}" if result and result.get("peak_bytes") else ""


def _contenders(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.case["results"]))


def _table(caption: str, header: list[str], lines: list[list[str]]) -> str:
    """Leaves out the columns that are empty, and puts a dash in any other empty cell."""
    columns = [
        (title, "---", *(cell or "–" for cell in cells))
        for title, *cells in zip(header, *lines, strict=True)
        if any(cells)
    ]
    table = "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))
    return f"{caption}\n\n{table}" if caption else table


def _conditions(records: list[Json]) -> str:
    facts = [records[0]["device"], records[0].get("limits")]
    facts += [f"PyTorch {record['torch']}" for record in records]
    return _listed(filter(None, [*facts, *sorted(record["date"][:10] for record in records)]))


def _recorded(rows: list[Row]) -> str:
    sources = (
        f"`{name}` ({result['recorded']})"
        for row in rows
        for name, result in row.case["results"].items()
        if "recorded" in result
    )
    return f"\n† Recorded in another run: {text}.\n" if (text := _listed(sources)) else ""


def step(rows: list[Row]) -> str:
    names, lines = _contenders(rows), []
    for name, case, _ in rows:
        results = case["results"]
        times = [_time(results.get(contender), "ms") for contender in names]
        memory = [_memory(results["heed"]), _memory(results.get(best_peer(results, "ms")))]
        floor = milliseconds(case["floor"]["ms"]) if "floor" in case else ""
        lines.append([name, case["description"], *times, floor, _times(speed_up(results, "ms")), *memory])
    titles = [name if name == "heed" else f"PyTorch {name}" for name in names]
    header = ["case", "model", *titles, "floor", "speed-up", "heed GiB", "PyTorch GiB"]
    caption = f"Milliseconds for a training step ({_conditions([row.record for row in rows])}):"
    return _table(caption, header, lines) + _recorded(rows)


def _attention_times(rows: list[Row], caption: str, key: str) -> str:
    names, lines = _contenders(rows), []
    for name, case, _ in rows:
        results, floor = case["results"], case.get("floor", {}).get(key)
        shape = case["description"] if key == "ms" else ""
        times = [_time(results.get(contender), key) for contender in names]
        over_floor = results["heed"][key] / floor if floor and key in results["heed"] else None
        # Over only the slower peers, a ratio would flatter heed.
        ratio = speed_up(results, key) if key in results.get(best_peer(results, "ms"), ()) else None
        lines.append([name, shape, *times, _times(ratio), _times(over_floor)])
    return _table(caption, ["case", "shape", *names, "speed-up", "heed ÷ floor"], lines)


def attention(rows: list[Row]) -> str:
    caption = f"Forward + backward, in milliseconds ({_conditions([row.record for row in rows])}):"
    tables = [_attention_times(rows, caption, "ms") + _recorded(rows)]
    if timed := [row for row in rows if "forward_ms" in row.case["results"]["heed"]]:
        tables.append(_attention_times(timed, "Forward alone, in milliseconds:", "forward_ms"))
    if sized := [row for row in rows if "peak_bytes" in row.case["results"]["heed"]]:
        names = _contenders(sized)
        lines = [[name, *(_memory(case["results"].get(each)) for each in names)] for name, case, _ in sized]
        tables.append(_table("Peak GiB of forward + backward, beyond the inputs:", ["case", *names], lines))
    return "\n".join(tables)


def summary(groups: dict[str, list[Row]]) -> str:
    """Every case beside its best peer, with the losses in bold."""
    lines = []
    for title, rows in groups.items():
        lines.append([" ", f"**{title}**", " ", " ", " "])
        for row in rows:
            result, ratio = row.case["results"][row.peer], _times(row.speed_up)
            peer = PEERS[row.peer].title + ("" if result["status"] == "ok" else f" ({result['status']})")
            peer += f", recorded: {result['recorded']}" if row.is_recorded else ""
            ratio = ratio if row.speed_up >= 1 else f"**{ratio}**"
            lines.append([row.name, row.case["description"], card(row.record), peer, ratio])
    return _table("", ["case", "what", "heed ran on", "best peer", "speed-up"], lines)


def headline(groups: dict[str, list[Row]]) -> str:
    """Each group's worst and best case."""
    lines = []
    for title, rows in groups.items():
        ratios = [row.speed_up for row in rows]
        span = " to ".join(dict.fromkeys(map(_times, (min(ratios), max(ratios)))))
        peers = _listed(PEERS[row.peer].title + " (recorded)" * row.is_recorded for row in rows)
        lines.append([title, str(len(rows)), span, peers, _listed(card(row.record) for row in rows)])
    return _table("", ["work", "cases", "speed-up", "best peers", "heed ran on"], lines)


def sweep(record: Json) -> str:
    calls = record["calls"]
    rated = sorted((call for call in calls if call.get("ratio")), key=lambda call: call["ratio"])
    slow = [call for call in rated if call["ratio"] < CLOSE_ENOUGH]
    failed = sum(call["status"] != "ok" for call in calls)
    median = _times(statistics.median(call["ratio"] for call in rated))
    text = (
        f"Of {len(calls)} calls with seed {record['seed']}, {failed} failed and {len(rated)} were timed "
        f"beside SDPA ({_conditions([record])}). "
        f"The median speed-up is {median}, and {len(slow)} are below {CLOSE_ENOUGH}×."
    )
    lines = [[str(call["index"]), call["description"], _times(call["ratio"])] for call in slow]
    return _table(text, ["call", "shape", "speed-up"], lines) if slow else text + "\n"
