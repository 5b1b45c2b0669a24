"""The benchmarks' results as Markdown. A ratio is another's time over heed's, so above 1 heed is faster."""

from typing import Any

Json = dict[str, Any]


def best_peer(results: Json, key: str) -> str | None:
    timed = [name for name, result in results.items() if name != "heed" and key in result]
    return min(timed, key=lambda name: results[name][key], default=None)


def speed_up(results: Json, key: str) -> float | None:
    best = best_peer(results, key)
    return results[best][key] / results["heed"][key] if best and key in results["heed"] else None


def milliseconds(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 2 if value >= 1 else 3}f}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def _time(result: Json | None, key: str) -> str:
    if result is None:
        return ""
    if key not in result:
        return "" if result["status"] == "recorded" else str(result["status"])
    return milliseconds(result[key]) + ("" if result["status"] == "ok" else f" ({result['status']})")


def _memory(result: Json | None) -> str:
    return f"{result['peak_bytes'] / 2**30:.2f}" if result and result.get("peak_bytes") else ""


def _contenders(record: Json) -> list[str]:
    return list(dict.fromkeys(name for case in record["cases"].values() for name in case.get("results", {})))


def _measured(record: Json) -> list[tuple[str, Json]]:
    return [(name, case) for name, case in record["cases"].items() if "results" in case]


def _table(caption: str, header: list[str], rows: list[list[str]]) -> str:
    """Leaves out the columns that are empty."""
    columns = [(title, "---", *cells) for title, *cells in zip(header, *rows, strict=True) if any(cells)]
    return f"{caption}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))


def _conditions(record: Json) -> str:
    return f"{record['device']}, PyTorch {record['torch']}, {record['date']}"


def step(record: Json) -> str:
    names = _contenders(record)
    rows = []
    for name, case in _measured(record):
        results = case["results"]
        times = [_time(results.get(contender), "ms") for contender in names]
        memory = [_memory(results["heed"]), _memory(results.get(best_peer(results, "ms")))]
        floor = milliseconds(case["floor"]["ms"]) if "floor" in case else ""
        rows.append([name, case["description"], *times, floor, _times(speed_up(results, "ms")), *memory])
    titles = [name if name == "heed" else f"PyTorch {name}" for name in names]
    header = ["case", "model", *titles, "floor", "speed-up", "heed GiB", "PyTorch GiB"]
    return _table(f"Milliseconds for a training step ({_conditions(record)}):", header, rows)


def _attention_times(record: Json, title: str, key: str) -> str:
    names = _contenders(record)
    rows = []
    for name, case in _measured(record):
        results, floor = case["results"], case.get("floor", {}).get(key)
        times = [_time(results.get(contender), key) for contender in names]
        over_floor = results["heed"][key] / floor if floor and key in results["heed"] else None
        rows.append([name, *times, _times(speed_up(results, key)), _times(over_floor)])
    return _table(f"{title}, in milliseconds:", ["case", *names, "speed-up", "heed ÷ floor"], rows)


def _attention_of_one_kind(record: Json) -> str:
    names = _contenders(record)
    shapes = [[name, case["description"]] for name, case in _measured(record)]
    memory = [
        [name, *(_memory(case["results"].get(each)) for each in names)] for name, case in _measured(record)
    ]
    tables = [
        _table(
            f"The cases ({_conditions(record)}). A speed-up is over the best peer.", ["case", "shape"], shapes
        ),
        _attention_times(record, "Forward + backward", "ms"),
        _attention_times(record, "Forward", "forward_ms"),
    ]
    if any(any(row[1:]) for row in memory):
        tables.append(_table("Peak GiB of forward + backward, beyond the inputs:", ["case", *names], memory))
    return "\n".join(tables)


def attention(record: Json) -> str:
    """Cases that have the same contenders share their tables."""
    kinds: dict[tuple[str, ...], Json] = {}
    for name, case in _measured(record):
        kinds.setdefault(tuple(case["results"]), {})[name] = case
    return "\n".join(_attention_of_one_kind({**record, "cases": cases}) for cases in kinds.values())
