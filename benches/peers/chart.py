"""Draws Farside's leads as an SVG bar chart."""

from math import log10

from leads import Outcome, groups_by_title

LEFT, WIDTH, RIGHT, ROW, TOP = 160, 720, 30, 19, 82
# The axis runs between two of these. A bar that would pass an end stops there.
TICKS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


def draw(outcomes: list[Outcome]) -> str:
    """Bars start at a lead of 1, on a logarithmic axis, and a tick marks each target."""
    sections = groups_by_title(outcomes)
    values = [value for groups in sections.values() for group in groups for value in (group.lead, group.target)]
    lowest = max((tick for tick in TICKS if tick <= min(*values, 1)), default=TICKS[0])
    highest = min((tick for tick in TICKS if tick >= max(*values, 3)), default=TICKS[-1])

    def position(lead: float) -> float:
        share = log10(min(max(lead, lowest), highest) / lowest) / log10(highest / lowest)
        return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)

    ticks = [tick for tick in TICKS if lowest <= tick <= highest]
    bottom = TOP + sum(ROW * (len(groups) + 2) for groups in sections.values()) - ROW
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14" font-weight="bold">Best peer\'s time divided by Farside\'s</text>',
        '<text x="10" y="38">Geometric mean of each group, on a logarithmic scale. '
        'A black tick marks the target; an orange bar misses it.</text>',
    ]
    parts += [f'<text x="{position(tick)}" y="{y}" text-anchor="middle">{tick}&#215;</text>'
              for tick in ticks for y in (TOP - 16, bottom + 16)]
    y = TOP
    for title, groups in sections.items():
        parts.append(f'<text x="10" y="{y + 8}" font-weight="bold">{title}</text>')
        y += ROW
        parts += [f'<path d="M{position(tick)} {y - 3}v{ROW * len(groups) + 3}" '
                  f'stroke="{"#888" if tick == 1 else "#ddd"}"/>' for tick in ticks]
        for group in groups:
            start, end = sorted((position(1), position(group.lead)))
            colour = "#3a7ca5" if group.lead >= group.target else "#d1603d"
            parts += [
                f'<text x="22" y="{y + 12}">{group.name}</text>',
                f'<text x="{LEFT - 12}" y="{y + 12}" text-anchor="end">{group.lead:.2f}</text>',
                f'<rect x="{start}" y="{y + 1}" width="{end - start:.1f}" height="13" fill="{colour}"/>',
                f'<path d="M{position(group.target)} {y - 1}v17" stroke="black" stroke-width="2"/>',
            ]
            y += ROW
        y += ROW
    return "\n".join([*parts, "</svg>\n"])
