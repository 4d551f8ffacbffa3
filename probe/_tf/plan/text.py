"""A plan, in words."""

from __future__ import annotations

import collections
import math
import re
import textwrap

from probe._core.tables import share
from probe._core.text import counted, printable, table
from probe._explain.wording.writer import percent
from probe._tf.plan.agreement import Errors
from probe._tf.plan.contents import SAVES_CASTS, Contents
from probe._tf.plan.tree import OUTSIDE
from probe._tf.private.compiling import KERAS_SCALE

_WIDTH, _MINOR_ROWS, _LITTLE_WORK = 100, 2, 0.5
_DIGITS = re.compile(r"\d+")


def describe(plan: Contents) -> str:
    parts = [_verdict(plan)]
    parts += [_layers(plan), _errors(plan), _footing(plan)] if plan.after else []
    parts += map(str, plan.findings)
    return "\n\n".join(filter(None, parts))


def _verdict(plan: Contents) -> str:
    fault = plan.before.fault if plan.before else ""
    if plan.is_safe:
        text = f"{plan.policy} is safe as it is."
    elif fault:
        text = f"{plan.policy} is not safe as it is: {fault}."
    elif plan.before:
        text = f"{plan.policy} is not safe as it is: it works on this batch, with little room."
    else:
        text = ""
    layers = len(plan.reasons.keys() - {OUTSIDE})
    if plan.after is None:
        text += f" No plan can help, since {plan.obstacle}."
    elif layers:
        text += f" This plan keeps {layers:,} of {counted(len(plan.layers), 'layer')} in float32."
    elif plan.reasons:
        text += " This plan casts the model's outputs to float32."
    return textwrap.fill(printable(text.strip()), _WIDTH)


def _layers(plan: Contents) -> str:
    alike: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for number, reason in plan.reasons.items():
        path = "(the loss)" if number == OUTSIDE else plan.layers[number].path
        alike[_DIGITS.sub("0", path), reason].append(path)
    rows = [[_folded(paths), str(len(paths)), why] for (_, why), paths in alike.items()]
    minor = [row for row in rows if row[2] == SAVES_CASTS]
    if len(minor) > _MINOR_ROWS:
        rows = [row for row in rows if row not in minor]
        rows.append(["(others between these)", str(sum(int(r[1]) for r in minor)), SAVES_CASTS])
    return table([["In float32", "Layers", "Why"], *rows], "<><") if rows else ""


def _folded(paths: list[str]) -> str:
    """`block_0/norm` and `block_1/norm` become `block_*/norm`."""
    columns = iter(zip(*map(_DIGITS.findall, paths), strict=True))
    return _DIGITS.sub(lambda found: found[0] if len(set(next(columns))) == 1 else "*", paths[0])


def _errors(plan: Contents) -> str:
    def row(label: str, errors: Errors) -> list[str]:
        values = [errors.loss, errors.gradients][: 1 + plan.has_loss]
        return [label, *map(_error, values)]

    rows = [["Error against float32", *(["Loss", "Gradients"] if plan.has_loss else ["Outputs"])]]
    rows += [row(plan.policy, plan.before)] if plan.before else []
    rows += [row("with this plan", plan.after)] if plan.after and plan.reasons else []
    return table(rows, "<>>"[: len(rows[0])])


def _error(value: float | None) -> str:
    if value is None or value == math.inf:
        return "-" if value is None else "not finite"
    return "<0.001%" if value < 1e-5 else percent(value)


def _footing(plan: Contents) -> str:
    half = plan.policy.removeprefix("mixed_")
    sentences = []
    if plan.half_share is not None:
        amount = share(plan.half_share, 1) if plan.half_share else "None"
        sentences.append(f"{amount} of the matrix work is in {half}.")
        if plan.half_share < _LITTLE_WORK and half == "float16":
            sentences.append("Smaller inputs, or mixed_bfloat16, may allow more.")
    run = f"Verified by running the {'planned ' * bool(plan.reasons)}model"
    if plan.loss_scale and half == "float16":
        scale = f"2^{math.log2(plan.loss_scale):.0f}"
        sentences.append(f"{run}, with a loss scale of {scale}.")
        if plan.loss_scale > KERAS_SCALE:
            start = f"initial_scale={scale.replace('^', '.0**')}"
            sentences.append(f"In a loop of your own, give Keras's scaler {start}.")
    else:
        sentences.append(f"{run}.")
    if not plan.has_loss:
        sentences.append("With no loss, the backward pass was not checked.")
    return textwrap.fill(" ".join(sentences), _WIDTH)
