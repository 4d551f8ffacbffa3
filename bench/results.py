"""What a benchmark found, as a table, JSON and a chart."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from probe._core.text import table
from probe._core.timing import Estimate


@dataclass(frozen=True)
class Row:
    """`unit` is "x" for a ratio, "%" for a share of a step, or a unit of its own."""

    section: str
    name: str
    figure: Estimate | None
    unit: str = "x"
    note: str = ""
    at_most: float | None = None
    at_least: float | None = None

    def show(self, value: float) -> str:
        if self.unit == "%":
            return f"{value:+.2%}" if abs(value) < 0.1 else f"{value:+,.0%}"
        return f"{value:.3g}" + ("x" if self.unit == "x" else f" {self.unit}")

    def verdict(self) -> str:
        if self.figure is None:
            return ""
        if self.at_most is not None:
            goal, is_met = f"at most {self.show(self.at_most)}", self.figure.value <= self.at_most
        elif self.at_least is not None:
            goal, is_met = (
                f"at least {self.show(self.at_least)}",
                self.figure.value >= self.at_least,
            )
        else:
            return ""
        return f"{goal}: {'met' if is_met else 'MISSED'}"

    def cells(self) -> list[str]:
        if self.figure is None:
            return [self.name, "", "", "", self.note]
        value, low, high = map(self.show, self.figure)
        interval = f"{low} to {high}" if self.figure.low < self.figure.high else ""
        return [self.name, value, interval, self.verdict(), self.note]


def exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


def as_table(rows: list[Row]) -> str:
    header = [rows[0].section, "median", "95% interval", "target", ""]
    return table([header, *(row.cells() for row in rows)], "<>><<")


def save(rows: list[Row], machine: dict[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    entries = [dataclasses.asdict(row) | {"verdict": row.verdict()} for row in rows]
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "rows": entries}, indent=1)
    )
    _chart([row for row in rows if row.figure and row.unit in "x%"], folder / "results.png")


def _chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1 + 0.22 * len(rows)), layout="constrained")
    groups = [group for unit in "x%" if (group := [row for row in rows if row.unit == unit])]
    if groups:
        grid = figure.subplots(len(groups), squeeze=False, height_ratios=list(map(len, groups)))
    for index, group in enumerate(groups):
        axes, is_share = grid[index, 0], group[0].unit == "%"
        for place, row in enumerate(group):
            value, low, high = (number * (100 if is_share else 1) for number in row.figure)
            color = "#0072B2" if "probe" in row.name or not is_share else "#999999"
            axes.barh(place, value, xerr=[[value - low], [high - value]], color=color)
        axes.set_yticks(range(len(group)), [f"{r.section}: {r.name}" for r in group], fontsize=7)
        axes.set_ylim(len(group), -1)
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xlabel("added step time, %" if is_share else "ratio")
    figure.savefig(path, dpi=110)
