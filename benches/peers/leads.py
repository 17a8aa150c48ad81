"""The times of one placement, and the leads that follow from them."""

from dataclasses import dataclass
from statistics import geometric_mean

# The least lead that any one cell may have.
WORST_CELL = 0.8

Times = dict[str, float]


@dataclass
class Cell:
    name: str
    # Microseconds by contender. One that failed the cell, or skipped it, is missing.
    times: Times
    best_peer: str | None


@dataclass
class Group:
    name: str
    lead: float
    target: float
    worst_cell: str
    worst_lead: float


@dataclass
class Outcome:
    placement: str
    title: str
    targets: dict[str, float]
    contenders: list[str]
    cells: list[Cell]

    def leads(self) -> dict[str, float]:
        """By cell. One that Farside failed has a lead near 0, and one that every peer failed has none."""
        return {cell.name: cell.times[cell.best_peer] / cell.times.get("farside", 1e12)
                for cell in self.cells if cell.best_peer and "farside" in self.contenders}

    def groups(self) -> list[Group]:
        """A group's lead is the geometric mean of its cells'."""
        members: dict[str, dict[str, float]] = {}
        for cell, lead in self.leads().items():
            members.setdefault(cell.split("/")[0], {})[cell] = lead
        return [Group(name, geometric_mean(leads.values()), self.targets[name],
                      min(leads, key=leads.__getitem__), min(leads.values()))
                for name, leads in members.items()]


def groups_by_title(outcomes: list[Outcome]) -> dict[str, list[Group]]:
    """Joins the placements that differ only in their program."""
    joined: dict[str, list[Group]] = {}
    for outcome in outcomes:
        for group in outcome.groups():
            joined.setdefault(outcome.title, []).append(group)
    return joined
