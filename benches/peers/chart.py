"""Draws Farside's leads as an SVG bar chart."""

from dataclasses import dataclass
from math import log10

LEFT, DECADE, ROW, TOP = 200, 190, 22, 58
LOWEST = 0.5


@dataclass
class Bar:
    placement: str
    group: str
    lead: float
    target: float


def position(lead: float) -> float:
    return round(LEFT + DECADE * log10(max(lead, LOWEST) / LOWEST), 1)


def draw(bars: list[Bar]) -> str:
    """Bars start at a lead of 1, on a logarithmic axis, and a tick marks each target."""
    ticks = [tick for tick in (1, 3, 10, 30, 100, 300, 1000, 3000) if tick <= 3 * max(bar.lead for bar in bars)] or [1]
    width, bottom = max(position(3 * ticks[-1]), 640), TOP + ROW * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14" font-weight="bold">Best peer\'s time divided by Farside\'s</text>',
        '<text x="10" y="38">Geometric mean of each group, on a logarithmic scale. A black tick marks the target.</text>',
    ]
    for tick in ticks:
        x = position(tick)
        parts.append(f'<path d="M{x} {TOP - 6}V{bottom}" stroke="{"#888" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}&#215;</text>')
    for row, bar in enumerate(bars):
        y = TOP + ROW * row
        start, end = sorted((position(1), position(bar.lead)))
        colour = "#3a7ca5" if bar.lead >= bar.target else "#d1603d"
        if row == 0 or bars[row - 1].placement != bar.placement:
            parts.append(f'<text x="10" y="{y + 12}" font-weight="bold">{bar.placement}</text>')
        parts += [
            f'<text x="{LEFT - 30}" y="{y + 12}" text-anchor="end">{bar.group}</text>',
            f'<rect x="{start}" y="{y + 1}" width="{end - start:.1f}" height="14" fill="{colour}"/>',
            f'<path d="M{position(bar.target)} {y - 1}v18" stroke="black" stroke-width="2"/>',
            f'<text x="{max(end, position(bar.target)) + 6:.1f}" y="{y + 12}">{bar.lead:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
