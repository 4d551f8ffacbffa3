"""The table of tensors."""

from __future__ import annotations

import math

from rich.cells import cell_len

from probe._core.formats import TARGETS
from probe._core.tables import share, sparkline
from probe._core.text import printable, table
from probe._report.model.risk import SHARES, Totals
from probe._report.text.fitting import elided

_NAME_WIDTH = 28
# Columns that a narrow terminal goes without, the first to go first.
_SPARE = ("histogram", "values", "underflow", "max |x|", "overflow", "subnormal")


def tensor_table(rows: list[Totals], target: str, width: int) -> str:
    def column(title: str, cells: list[str]) -> list[str]:
        return [title, *(c if row.dtype else "-" for c, row in zip(cells, rows, strict=True))]

    columns = {
        "values": column("values", [f"{row.values:,}" for row in rows]),
        "non-finite": ["inf/NaN at", *map(_first_nonfinite, rows)],
        **{
            field: column(field, [share(row.counts[field], row.counts["size"]) for row in rows])
            for field in SHARES
        },
        "max |x|": column("max |x|", [f"{row.max_abs:.3g}" for row in rows]),
        "histogram": column(
            f"under|{target}|over", [sparkline(row.histogram, TARGETS[target]) for row in rows]
        ),
    }
    if not all(math.isnan(row.error) for row in rows):  # in place of a range, which it has not
        cells = ["-" if math.isnan(row.error) else f"{row.error:.1%}" for row in rows]
        columns["error"] = column("error", cells)
        del columns["histogram"]
    names = ["tensor", *(printable(row.name) for row in rows)]

    def room() -> int:
        return width - sum(2 + max(map(len, cells)) for cells in columns.values())

    for spare in _SPARE:
        if room() < min(max(map(cell_len, names)), _NAME_WIDTH):
            columns.pop(spare, None)
    names = [elided(name, max(room(), 8)) for name in names]
    align = "<" + "".join("<" if key == "histogram" else ">" for key in columns)
    return table(list(zip(names, *columns.values(), strict=True)), align)


def _first_nonfinite(row: Totals) -> str:
    if not row.dtype:
        return "no gradient"  # here, since no terminal goes without this column
    if row.first_harm_step is not None:
        return f"step {row.first_harm_step:,}"
    return "routine" if row.nonfinite_steps else "-"
