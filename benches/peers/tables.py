"""Lays out times and leads as text for the terminal, and as Markdown for the manual."""

from leads import Cell, Outcome, groups_by_title


def as_text(outcome: Outcome) -> str:
    """Every contender's time in every cell."""
    names, leads = outcome.contenders, outcome.leads()
    lines = [f"{outcome.placement + ' (microseconds)':32}" + "".join(f"{name:>13}" for name in names) + f"{'lead':>9}"]
    for cell in outcome.cells:
        times = "".join(f"{cell.times[name]:13.3f}" if name in cell.times else f"{'-':>13}" for name in names)
        lines.append(f"{cell.name:32}{times}" + (f"{leads[cell.name]:9.2f}" if cell.name in leads else ""))
    return "\n".join(lines)


def figure(value: float, most_decimals: int) -> str:
    """Three significant digits, where that many decimals allow."""
    decimals = sum(value < limit for limit in (99.95, 9.995, 0.9995))
    return f"{value:.{min(decimals, most_decimals)}f}"


def lead_against(lead: float, floor: float) -> str:
    return figure(lead, 2) if lead >= floor else f"**{figure(lead, 2)}**"


def markdown_table(alignments: str, rows: list[list[str]]) -> str:
    """The first row is the header. `alignments` has an l or an r for each column."""
    rule = ["---:" if side == "r" else "---" for side in alignments]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def by_group(outcomes: list[Outcome]) -> str:
    rows = [["Placement", "Group", "Lead", "Target", "Worst cell", "Its lead"]]
    for title, groups in groups_by_title(outcomes).items():
        rows += [[title if group is groups[0] else "", group.name, lead_against(group.lead, group.target),
                  f"{group.target:g}", group.worst_cell.split("/")[1], lead_against(round(group.worst_lead, 2), 1)]
                 for group in groups]
    return markdown_table("llrrlr", rows)


def time_and_lead(cell: Cell, lead: float | None) -> list[str]:
    if "farside" not in cell.times:
        return ["**failed**", ""]
    time = figure(cell.times["farside"], 3)
    if lead is None:
        return [time, ""]
    lead = round(lead, 2)
    return [time, lead_against(lead, 1) + (f" ({cell.best_peer})" if lead < 1 else "")]


def by_cell(outcomes: list[Outcome]) -> str:
    titles = list(dict.fromkeys(outcome.title for outcome in outcomes))
    entries: dict[str, dict[str, list[str]]] = {}
    for outcome in outcomes:
        leads = outcome.leads()
        for cell in outcome.cells:
            entries.setdefault(cell.name, {})[outcome.title] = time_and_lead(cell, leads.get(cell.name))
    rows = [["Cell", *(text for title in titles for text in (title, "Lead"))]]
    rows += [[name, *(text for title in titles for text in entry.get(title, ["", ""]))]
             for name, entry in entries.items()]
    return markdown_table("l" + "rr" * len(titles), rows)


def as_markdown(outcomes: list[Outcome]) -> str:
    return "\n\n".join([
        "A group's lead is in bold where it misses its target, and a cell's where it is below 1.",
        by_group(outcomes),
        "Microseconds for Farside, and its lead. Where a peer is faster, the lead is in bold and the peer is named.",
        by_cell(outcomes),
    ]) + "\n"
