"""A run as a pandas table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from probe._analysis.norms import GradientNorm, update_ratios
from probe._analysis.reading import tracks
from probe._core.record import COUNTS
from probe._core.roles import Role, role_of
from probe._storage.run_data import RunData

if TYPE_CHECKING:
    import pandas

_OF_STEP = ("loss", "loss_scale", "applied")
_OF_TENSOR = (*COUNTS, "min_abs", "max_abs", "norm", "error")


def to_pandas(run: RunData, names: Iterable[str] | None) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("Run.to_pandas needs pandas: pip install pandas") from error

    # Every gradient is read for the global norm, whichever tensors are asked for.
    chosen = run.names if names is None else [names] if isinstance(names, str) else list(names)
    wanted, norm, tables = set(chosen), GradientNorm(run), {}
    gradients = [name for name in run.names if role_of(name) is Role.GRADIENT]
    for name, track in tracks(run, "reading the run", list(dict.fromkeys([*chosen, *gradients]))):
        norm.add(name, track)
        if name in wanted:
            columns = {"step": run.steps, "name": str(name)}
            columns.update((field, getattr(run, field)) for field in _OF_STEP)
            columns.update((field, getattr(track, field)) for field in _OF_TENSOR)
            columns["update_ratio"] = update_ratios(run, name, track)
            tables[name] = pandas.DataFrame(columns)[track.present]
    if not chosen:
        return pandas.DataFrame(
            columns=["step", "name", *_OF_STEP, *_OF_TENSOR, "update_ratio", "grad_norm"]
        )
    table = pandas.concat([tables[name] for name in chosen])
    table["grad_norm"] = norm.values[table.index]
    return table.sort_values("step", kind="stable", ignore_index=True)
