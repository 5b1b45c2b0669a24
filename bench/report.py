"""Writes bench/results/ into docs/performance.md, as tables and a chart: python3 -m bench.report"""

import argparse
import json
import re
import sys
import textwrap
from pathlib import Path

from bench import tables
from bench.tables import Json

ROOT = Path(__file__).resolve().parent.parent


def with_section(page: str, name: str, text: str) -> str:
    """Replaces what lies between the markers of `name`, or appends them."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    section = f"{begin}\n{text}{end}"
    if begin not in page and end not in page:
        return f"{page}\n{section}\n"
    page, count = re.subn(f"{re.escape(begin)}.*?{re.escape(end)}", lambda _: section, page, flags=re.DOTALL)
    if count == 0:
        sys.exit(f"the page must hold {begin} and then {end}, or neither")
    return page


def draw(record: Json, path: Path) -> None:
    """For each case with peers, how near heed and the best peer come to the hardware's floor."""
    import matplotlib
    from matplotlib.figure import Figure

    cases = {name: case for name, case in record["cases"].items() if len(case.get("results", ())) > 1}
    figure = Figure(figsize=(9, 1 + 0.55 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for row, case in enumerate(cases.values()):
        results = case["results"]
        for name, shift, colour in (
            ("heed", -0.2, "#1f6feb"),
            (tables.best_peer(results, "ms"), 0.2, "#9aa4af"),
        ):
            if time := results.get(name, {}).get("ms"):
                bars = axes.barh(row + shift, 100 * case["floor"]["ms"] / time, 0.38, color=colour)
                axes.bar_label(bars, [f"{name} {tables.milliseconds(time)} ms"], padding=3, fontsize=8)
    labels = [textwrap.fill(f"{name}: {case['description']}", 44) for name, case in cases.items()]
    axes.set_yticks(range(len(cases)), labels, fontsize=8)
    right = max(110, axes.get_xlim()[1])  # a card may be faster than the floor's
    axes.set(
        xlim=(0, right), ylim=(len(cases) - 0.4, -0.6), xlabel="speed: the floor's time ÷ this time, in %"
    )
    axes.spines[["top", "right"]].set_visible(False)
    work = "A training step" if record["benchmark"] == "step" else "Attention, forward + backward"
    figure.suptitle(f"{work}: heed and the best peer on {record['device']}", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "heed"}):  # the same file each time
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=ROOT / "bench" / "results", help="a folder of JSON files"
    )
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    options = parser.parse_args()
    files = sorted(options.results.glob("*.json"))
    if not files:
        parser.error(f"{options.results} holds no results; run bench.step or bench.attention first")

    page = options.page.read_text(encoding="utf-8") if options.page.exists() else "# Performance\n"
    for file in files:
        record = json.loads(file.read_text(encoding="utf-8"))
        text = tables.step(record) if record["benchmark"] == "step" else tables.attention(record)
        cases = record["cases"].values()
        if all("floor" in case for case in cases) and any(len(case.get("results", ())) > 1 for case in cases):
            chart = options.page.with_name(f"{file.stem}.svg")
            draw(record, chart)
            text = f"![heed and the best peer on each case]({chart.name})\n\n{text}"
        page = with_section(page, file.stem, text)
    options.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
