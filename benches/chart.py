"""Draws the ratios in the first table of a Markdown file, such as that of versus.py, as an SVG.

    python3 benches/chart.py docs/performance.md > docs/performance.svg
"""

import itertools
import math
import sys
from html import escape
from pathlib import Path

WIDTH, LABELS, BAR, ROW, TOP = 760, 290, 13, 36, 44
SERIES = (("Prefill", "#c2571a"), ("Decode", "#2b6ca3"))


def read_table(text: str) -> list[tuple[str, list[float]]]:
    """Each row's first cell, and its cells in the columns that are headed "Ratio"."""
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), text.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    columns = [index for index, title in enumerate(header) if title == "Ratio"]
    return [(row[0], [float(row[index]) for index in columns]) for row in rows]


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'


def draw(rows: list[tuple[str, list[float]]]) -> str:
    most = math.ceil(max(max(ratios) for _, ratios in rows))
    unit, bottom = (WIDTH - LABELS - 50) / most, TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}">',
        '<g font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(12, 24, "Kiln's speed, as a multiple of llama.cpp's"),
    ]
    for index, (name, colour) in enumerate(SERIES):
        left = LABELS + 90 * index
        parts += [bar(left, 13, BAR, colour), label(left + BAR + 5, 24, name)]
    for tick in range(most + 1):
        x, colour = LABELS + tick * unit, "black" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {TOP - 6}V{bottom}" stroke="{colour}"/>')
        parts.append(label(x, bottom + 16, f"{tick}×", "middle"))
    for row, (name, ratios) in enumerate(rows):
        top = TOP + ROW * row
        parts.append(label(LABELS - 10, top + BAR + 4, name, "end"))
        for index, (ratio, (_, colour)) in enumerate(zip(ratios, SERIES, strict=True)):
            y = top + index * (BAR + 1)
            parts.append(bar(LABELS, y, ratio * unit, colour))
            parts.append(label(LABELS + ratio * unit + 5, y + BAR - 2, f"{ratio:.1f}"))
    return "\n".join([*parts, "</g></svg>"])


if __name__ == "__main__":
    print(draw(read_table(Path(sys.argv[1]).read_text(encoding="utf-8"))))
