"""Writes bench/results/ into docs/performance.md and the README: python3 -m bench.report"""

import argparse
import json
import re
import sys
from pathlib import Path

from bench import tables
from bench.latest import latest
from bench.tables import Json, Row

ROOT = Path(__file__).resolve().parent.parent

# Each group's title, its section of the page, and a pattern for its cases' benchmark and name.
GROUPS = [
    ("Training steps", "step", r"step (?!small).*(?<!fp8)"),
    ("Steps in fp8", "step", "step .*fp8"),
    ("A step on the CPU", "step", "step small"),
    ("Plain softmax attention", "softmax", "attention f.*"),
    ("Attention with a bias", "softmax", "attention b.*"),
    ("Calls from real models", "softmax", "attention e.*"),
    ("Lightning attention", "linear", "attention (l.*|g[4-7])"),
    ("The gated delta rule", "linear", "attention g.*"),
    ("Neighborhood attention", "neighborhood", "attention n.*"),
]
LIMITED = ("An older GPU's kernels", "older")
FASTER, SLOWER = "#1f6feb", "#d1495b"
WIDEST_BAR = 12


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


def grouped(records: list[Json]) -> dict[tuple[str, str], list[Row]]:
    """Each case's latest result, under its group's title and section."""
    groups: dict[tuple[str, str], list[Row]] = {group[:2]: [] for group in GROUPS} | {LIMITED: []}
    for record in latest(records):
        for row in tables.rows_of(record):
            matches = (
                group[:2] for group in GROUPS if re.fullmatch(group[2], f"{record['benchmark']} {row.name}")
            )
            group = LIMITED if record.get("limits") else next(matches, ("Other cases", "others"))
            groups.setdefault(group, []).append(row)
    for rows in groups.values():
        rows.sort(key=lambda row: re.sub(r"\d+", lambda number: number[0].zfill(9), row.name))
    return {group: rows for group, rows in groups.items() if rows}


def details(rows: list[Row]) -> str:
    """Tables of their own for each device, and for the cases that have no peer."""
    parts: dict[tuple[str, str, bool], list[Row]] = {}
    for row in sorted(rows, key=lambda row: not row.peer):
        key = row.record["device"], row.record.get("limits", ""), bool(row.peer)
        parts.setdefault(key, []).append(row)
    return "\n".join(
        tables.step(part) if part[0].record["benchmark"] == "step" else tables.attention(part)
        for part in parts.values()
    )


def draw(groups: dict[str, list[Row]], path: Path) -> None:
    """A bar from 1× to each case's speed-up, in two columns."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    lines = sum(len(rows) + 1 for rows in groups.values())
    columns: list[list[str | Row]] = [[], []]
    for title, rows in groups.items():
        columns[len(columns[0]) + len(rows) / 2 > lines / 2 or bool(columns[1])] += [title, *rows]
    height = max(map(len, columns))
    ratios = [row.speed_up for rows in groups.values() for row in rows]
    figure = Figure(figsize=(9, 1.2 + 0.17 * height), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2), columns, strict=True):
        for place, row in enumerate(column):
            if isinstance(row, Row):
                colour = FASTER if row.speed_up >= 1 else SLOWER
                axes.barh(place, row.speed_up - 1, 0.7, 1, color=colour, alpha=0.4 if row.is_recorded else 1)
                label = f" {row.speed_up:.2f}× {tables.PEERS[row.peer].title}"
                axes.text(min(max(row.speed_up, 1), WIDEST_BAR), place, label, va="center", fontsize=7)
        labels = [row.name if isinstance(row, Row) else "" for row in column]
        axes.set_xscale("log")
        axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5×", "1×", "2×", "4×", "8×"])
        axes.set_yticks(range(len(column)), labels)
        axes.set(xlim=(min(0.7, *ratios), WIDEST_BAR), ylim=(height - 0.4, -0.8))
        axes.minorticks_off()
        axes.tick_params(labelsize=7, left=False)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.spines[["top", "right", "left"]].set_visible(False)
        for place, row in enumerate(column):
            if isinstance(row, str):
                axes.text(1.03, place + 0.1, row, va="center", fontsize=8, fontweight="bold")
    keys = [
        ("heed is faster", FASTER, 1.0),
        ("heed is slower", SLOWER, 1.0),
        ("a recorded peer", FASTER, 0.4),
    ]
    patches = [Patch(label=label, color=colour, alpha=alpha, linewidth=0) for label, colour, alpha in keys]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    figure.suptitle(f"heed's speed-up over the best peer (log scale, bars cut at {WIDEST_BAR}×)", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "heed"}):  # the same file each time
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=ROOT / "bench" / "results", help="a folder of JSON files"
    )
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    parser.add_argument(
        "--readme", type=Path, help="gets the headline figures; by default only with this manual"
    )
    options = parser.parse_args()
    records = [
        json.loads(file.read_text(encoding="utf-8")) for file in sorted(options.results.glob("*.json"))
    ]
    groups = grouped([record for record in records if record["benchmark"] != "sweep"])
    if not groups:
        parser.error(f"{options.results} holds no results; run bench.step or bench.attention first")

    sections: dict[str, list[Row]] = {}
    for (_, section), rows in groups.items():
        sections.setdefault(section, []).extend(rows)
    texts = {section: details(rows) for section, rows in sections.items()}
    if sweeps := [record for record in records if record["benchmark"] == "sweep" and "date" in record]:
        texts["sweep"] = tables.sweep(max(sweeps, key=lambda record: record["date"]))
    rated = {title: [row for row in rows if row.speed_up] for (title, _), rows in groups.items()}
    if rated := {title: rows for title, rows in rated.items() if rows}:
        chart = options.page.with_name("speed-up.svg")
        draw(rated, chart)
        picture = f"![heed's speed-up over the best peer in each case]({chart.name})"
        texts = {"summary": f"{picture}\n\n{tables.summary(rated)}", **texts}

    page = options.page.read_text(encoding="utf-8") if options.page.exists() else "# Performance\n"
    for section, text in texts.items():
        page = with_section(page, section, text)
    options.page.write_text(page, encoding="utf-8")
    is_manual = options.page == parser.get_default("page")
    if rated and (readme := options.readme or (ROOT / "README.md" if is_manual else None)):
        text = with_section(readme.read_text(encoding="utf-8"), "headline", tables.headline(rated))
        readme.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
