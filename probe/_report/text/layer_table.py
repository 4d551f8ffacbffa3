"""The table of layers, by their error in a scaled format."""

from __future__ import annotations

import math

from probe._analysis.rounding import COLUMNS, LayerError
from probe._core.text import printable, table
from probe._report.text.fitting import elided

TITLES = dict(zip(COLUMNS, ("weight", "act", "act_grad", "grad"), strict=True))
COST_NOTE = (
    "cost is the layer's predicted share of what rounding does to the loss, from its errors and "
    "their gradients. A * marks a layer that should stay wider."
)
NO_COST_NOTE = "Record weights and activations too, to see what each layer's error costs the loss."


def layer_cells(rows: list[LayerError]) -> list[list[str]]:
    """With the titles first, and only the columns that were recorded."""
    columns = {TITLES[key]: [row.errors.get(key, math.nan) for row in rows] for key in COLUMNS}
    columns["cost"] = [row.cost for row in rows]
    shown = [
        [title, *("-" if math.isnan(value) else f"{value:.1%}" for value in values)]
        for title, values in columns.items()
        if not all(map(math.isnan, values))
    ]
    names = ["layer", *(printable(row.layer) + " *" * row.keep_wider for row in rows)]
    return list(map(list, zip(names, *shown, strict=True)))


def layer_note(rows: list[LayerError]) -> str:
    return NO_COST_NOTE if all(math.isnan(row.cost) for row in rows) else COST_NOTE


def layer_table(rows: list[LayerError], width: int) -> str:
    cells = layer_cells(rows)
    room = width - sum(2 + max(map(len, column)) for column in list(zip(*cells, strict=True))[1:])
    fitted = [[elided(name, max(room, 8)), *rest] for name, *rest in cells]
    return table(fitted, "<" + ">" * (len(cells[0]) - 1))
