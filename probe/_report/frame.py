"""A run as a pandas table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from probe._core.record import COUNTS
from probe._storage.run_data import RunData

if TYPE_CHECKING:
    import pandas

_OF_STEP = ("loss", "loss_scale", "applied")
_OF_TENSOR = (*COUNTS, "min_abs", "max_abs")


def to_pandas(run: RunData, names: Iterable[str] | None) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("Run.to_pandas needs pandas: pip install pandas") from error

    def rows(name: str) -> pandas.DataFrame:
        history = run[name]
        columns = {"step": run.steps, "name": str(name)}
        columns.update((field, getattr(run, field)) for field in _OF_STEP)
        columns.update((field, getattr(history, field)) for field in _OF_TENSOR)
        return pandas.DataFrame(columns)[history.present]

    chosen = run.names if names is None else [names] if isinstance(names, str) else list(names)
    if not chosen:
        return pandas.DataFrame(columns=["step", "name", *_OF_STEP, *_OF_TENSOR])
    return pandas.concat(map(rows, chosen)).sort_values("step", kind="stable", ignore_index=True)
