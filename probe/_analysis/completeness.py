"""Whether a run's log is whole. Where it is not, nothing else that is said of the run is sure."""

from __future__ import annotations

from probe._core.roles import Role, role_of
from probe._core.text import counted, listing
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause
from probe._storage.run_data import RunData

_DAMAGE_LISTED = 3


def shortcomings(run: RunData) -> list[Finding]:
    """Damage far into a long log is known only once its tensors have been read."""
    said = {
        "damaged-log": run.damage and _damage(run),
        "empty-run": not len(run.steps) and _EMPTY,
        "missing-replica": run.missing_replicas and _missing(run),
        "dropped-steps": run.dropped and not run.damage and _dropped(run),
    }
    found = [diagnosis("warning", kind, Cause(), *texts) for kind, texts in said.items() if texts]
    if run.is_unfinished:
        found.append(diagnosis("note", "unfinished-run", Cause(), _unfinished(run), ""))
    return found


def coverage(run: RunData) -> str:
    """What an all-clear rests on, and what it cannot speak for."""
    roles = set(map(role_of, run.names))
    parts = {
        "the loss": run.has_loss.any(),
        "gradients": Role.GRADIENT in roles,
        "the optimizer's settings": bool(run.optimizer),
        "activations": Role.ACTIVATION in roles,
        "weights": Role.WEIGHT in roles,
        "ops inside layers": run.ops_are_measured,
    }
    checked, missed = ([part for part in parts if parts[part] == was] for was in (True, False))
    span = int(run.steps[-1] - run.steps[0]) + 1 if len(run.steps) else 0
    steps = f"{len(run.steps):,} of " * (len(run.steps) < span) + counted(span, "step")
    said = f"Checked over {steps}, for {run.target_title}: {', '.join(checked) or 'nothing'}."
    return said + f" Not recorded: {', '.join(missed)}." * bool(missed)


_EMPTY = (
    "No step was recorded. The run is empty, so nothing is known of it.",
    "check that training ran, and that its step calls record.",
)


def _damage(run: RunData) -> tuple[str, str]:
    more = len(run.damage) - _DAMAGE_LISTED
    details = run.damage[:_DAMAGE_LISTED] + [f"and {more:,} more in run.damage"] * (more > 0)
    return (
        f"The log is damaged, and the part that is lost may hold a problem: {'; '.join(details)}.",
        "check the disk's room and health, and that nothing else writes to the log folder.",
    )


def _missing(run: RunData) -> tuple[str, str]:
    numbers = listing([str(replica) for replica in run.missing_replicas])
    return (
        f"The run is missing {counted(len(run.missing_replicas), 'replica')} ({numbers}). Its "
        "counts and its loss are those of the others alone.",
        "give every worker the same shared logdir, or copy their files into one run's folder.",
    )


def _dropped(run: RunData) -> tuple[str, str]:
    return (
        f"The run lacks {counted(run.dropped, 'step')}, dropped before they could be written.",
        "run fewer steps in one compiled call, or pass every=N.",
    )


def _unfinished(run: RunData) -> str:
    end = f" It stops at step {run.steps[-1]:,}." if len(run.steps) else ""
    return (
        "The log is unfinished: it is still being written, its process was killed, or its disk "
        f"could not be written to.{end}"
    )
