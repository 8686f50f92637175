"""Turns races into Markdown tables and SVG plots."""

import math
from html import escape

from contenders import NEAR, STATES
from races import OURS, Race

COLOURS = ["#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#ff7f0e", "#7f7f7f"]
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 380, 60, 150, 36, 44


def size_text(size: int) -> str:
    shift, unit = next(pair for pair in ((20, "MiB"), (10, "KiB"), (0, "B")) if size >> pair[0])
    return f"{size >> shift} {unit}"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def ratio_cell(race: Race, size: int, state: str) -> str:
    ratio = race.ratio(size, state)
    is_behind = ratio > 1 if race.unit.is_time else ratio < 1
    return f"**{number(ratio)}**" if is_behind and race.rivals != ["baseline"] else number(ratio)


def table(races: list[Race]) -> str:
    names = list(dict.fromkeys(name for race in races for name in race.contenders))
    rows = [["measure", "cores", *names, "ratio"], ["---"] * (len(names) + 3)]
    for race in races:
        for size in race.workload.sizes:
            title = f"{size_text(size)} {race.title}" if len(race.workload.sizes) > 1 else race.title
            for state in race.states(size):
                medians = race.medians(size, state)
                cells = [number(medians[name]) if name in medians else "" for name in names]
                rows.append([f"{title}, {race.unit.name}", state, *cells, ratio_cell(race, size, state)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def plot(race: Race) -> str:
    """Medians against size, on logarithmic axes."""
    sizes = race.workload.sizes
    curves = {
        (name, state): [(size, medians[name]) for size in sizes if name in (medians := race.medians(size, state))]
        for name in race.contenders
        for state in STATES
    }
    values = [value for curve in curves.values() for _, value in curve]
    low, high = math.floor(math.log10(min(values, default=1))), math.ceil(math.log10(max(values, default=10)))

    def x_of(size: int) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y_of(value: float) -> float:
        return HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (math.log10(value) - low) / (high - low)

    better = "lower" if race.unit.is_time else "higher"
    title = f"{race.group.removesuffix('-sweep')}: {race.title} in {race.unit.name}; {better} is better; near is dashed, far solid"
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', text(LEFT, 22, title, 'font-weight="bold"')]
    for value in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{LEFT} {y_of(value):.0f}H{WIDTH - RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 6, y_of(value) + 4, f"{value:g}", 'text-anchor="end"'))
    for size in (8, 512, 4 << 10, 64 << 10, 1 << 20, 64 << 20):
        parts.append(f'<path d="M{x_of(size):.0f} {TOP}V{HEIGHT - BOTTOM}" stroke="#ddd"/>')
        parts.append(text(x_of(size), HEIGHT - BOTTOM + 18, size_text(size), 'text-anchor="middle"'))
    for place, name in reversed(list(enumerate(race.contenders))):
        pen = f'stroke="{COLOURS[place]}" stroke-width="{3 if name == OURS else 1.5}" fill="none"'
        for state in STATES:
            if curve := curves[name, state]:
                points = " ".join(f"{x_of(size):.1f},{y_of(value):.1f}" for size, value in curve)
                dashes = "5 4" if state == NEAR else "none"
                parts.append(f'<polyline points="{points}" stroke-dasharray="{dashes}" {pen}/>')
                parts.append(f'<circle cx="{x_of(curve[0][0]):.1f}" cy="{y_of(curve[0][1]):.1f}" r="2" {pen}/>')
        parts.append(f'<path d="M{WIDTH - RIGHT + 12} {TOP + 10 + 20 * place}h22" {pen}/>')
        parts.append(text(WIDTH - RIGHT + 40, TOP + 14 + 20 * place, name))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
