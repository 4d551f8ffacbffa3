"""How a bad value came about, and what would remove it at its root."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probe._explain.engine.replayer import Event
from probe._explain.evidence.damage import safe_constant
from probe._explain.evidence.growth import Growth
from probe._explain.evidence.lineage import Offence
from probe._explain.limits import FLOAT32_NOISE
from probe._explain.mend.remedies import Rewrite
from probe._explain.program.changes import IN_LOGS, Change, Form, variance_of
from probe._explain.program.graph import (
    FLOAT32,
    FORMATS,
    Node,
    Value,
    before_constants,
    downstream,
    in_order,
    source,
    upstream,
)
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._explain.wording.phrase import Phrase, say

_EXPONENT_LIMITS = (10.0, 5.0)
_LINKS_SHOWN = 3
_SMALL = 1e-6


class RootCause(NamedTuple):
    """`advice` is for where no remedy can be tried. `input` is the part of the batch at fault."""

    why: Sequence[Phrase | None] = ()
    remedies: Sequence[Rewrite] = ()
    advice: Phrase | None = None
    at: Node | None = None
    input: str = ""

    @property
    def suggestion(self) -> Phrase | None:
        return self.advice or next((remedy.wording for remedy in self.remedies), None)


def stable_forms(node: Node) -> Iterator[Rewrite]:
    """The same on paper as what `node` is a part of, and free of its fault."""
    if variance_of(node):
        yield Rewrite(say("two_passes"), [Change(Form.CENTRED, node.outputs[0])], True)
    if not node.does(Does.COMPOUNDS) and node.traits.limits[:1] != (0,):
        return

    def is_in_logs(value: Value) -> bool:
        return (
            value.node.does(IN_LOGS | Does.COPIES | Does.CASTS) and not value.node.origin.backward
        )

    def terms_of(end: Node) -> list[Node]:
        return in_order(upstream([end.operand], is_in_logs))

    reached = in_order(downstream(node.outputs, lambda v: v.node is node or is_in_logs(v)))
    ends = [end for end in reached if not end.origin.backward]
    logs = [end for end in ends if end.does(Does.LOGS)]
    ratios = [end for end in ends if end.does(Does.DIVIDES)]
    ratios = [end for end in ratios if any(term.name == node.name for term in terms_of(end))]
    for end in [*logs[:1], *ratios[:1]]:
        between = [term for term in terms_of(end) if term.order > node.order]
        key = "logs_summed" if node.does(Does.COMPOUNDS) else "log_of_sigmoid"
        if node.traits.domain and node.traits.domain.matrix:
            key = "log_of_determinant"
        elif any(other.does(Does.REDUCES) for other in between):
            key = "logsumexp" if end.does(Does.LOGS) else "softmax"
        elif node.does(Does.SHARES_OUT):
            key = "log_of_softmax"
        elif node.does(Does.EXPONENTIATES):
            key = "softplus" if end.does(Does.LOGS) else "sigmoid"
        yield Rewrite(say(key), [Change(Form.IN_LOGS, end.outputs[0])], True)


def of_offence(step: Step, offence: Offence) -> RootCause:
    node, domain = offence.event.node, offence.event.node.traits.domain
    assert domain
    if domain.matrix:
        return of_matrix(offence.event)
    state = "at_pole" if not offence.is_outside else "negative" if domain.low == 0 else "outside"
    key = "divides_by_zero" if node.does(Does.DIVIDES) else state
    facts = {"op": node, "which": offence.which, "value": offence.worst, "domain": domain}
    why = [say(key, **facts, origin=offence.born_in)]
    links = [link for link in offence.chain if not link.event.node.does(Does.MOVES | Does.CASTS)]
    born = offence.chain[0] if offence.birth != "plain" else None
    if born:
        made, operands = born.event.node, [x for _, x in born.event.operands()]
        given = operands[0][born.which] if operands[0].shape == born.which.shape else operands[0]
        furthest = float(given.flat[np.abs(given).argmax()])
        facts = {"op": made, "value": born.worst, "size": abs(furthest)}
        facts["given"] = say("given", size=furthest) if made.traits.limits else None
        later = [link for link in links if link is not born][-_LINKS_SHOWN:]
        passed = [say("link", op=link.event.node, value=link.worst) for link in later]
        form = FORMATS[made.outputs[0].dtype]
        why.insert(0, say(f"born_of_{offence.birth}", **facts, form=form, passed=passed))
    is_of_a_moment = any(each.event.node.does(Does.ROOTS) for each in links) or node.does(
        Does.ROOTS
    )
    if node.origin.optimizer and is_of_a_moment:
        return RootCause(why, advice=say("raise_epsilon"))
    forms = list(stable_forms(born.event.node)) if born else []
    is_fault = offence.birth in ("underflow", "saturation", "cancellation", "constant")
    at = born.event.node if born and is_fault else None
    return RootCause(why, [*forms, *_kept_inside(step, offence)], at=at)


def _kept_inside(step: Step, offence: Offence) -> Iterator[Rewrite]:
    node, domain = offence.event.node, offence.event.node.traits.domain
    assert domain
    if not offence.is_outside and domain.high == math.inf:
        yield from _shifted(node)
        return
    form = FORMATS[node.operand.dtype]
    if domain.high < math.inf:
        nearest = 10.0 ** math.ceil(math.log10(4 * 2.0**-form.mantissa_bits))
        for margin in (nearest, 10 * nearest, 100 * nearest):
            ends = domain.low + margin, domain.high - margin
            change = Change(Form.CLAMPED, node.operand, node, ends)
            yield Rewrite(say("clip_inside", op=node, ends=ends), [change])
        return
    floor = domain.low + max(_SMALL, safe_constant(form, False))
    is_slight = domain.low - offence.worst <= FLOAT32_NOISE * np.abs(offence.values).max()
    is_learned = offence.born_in in step.learned
    if (
        is_learned
        and not is_slight
        and offence.birth == "plain"
        and not offence.born_in.node.does(Does.SUBTRACTS)
    ):
        named = before_constants(node.operand)
        yield Rewrite(
            say("make_positive", value=named, floor=floor),
            [Change(Form.POSITIVE, named, None, (floor,))],
        )
    wording = say(
        "keep_above" if is_learned or is_slight else "clean_or_keep_above", op=node, floor=floor
    )
    yield Rewrite(wording, [Change(Form.CLAMPED, node.operand, node, (floor, math.inf))])


def _shifted(node: Node) -> Iterator[Rewrite]:
    smallest = max(_SMALL, safe_constant(FORMATS[node.operand.dtype], False))
    key = "shift_divisor" if node.does(Does.DIVIDES) else "shift"
    for shift in (smallest, 100 * smallest):
        yield Rewrite(
            say(key, op=node, shift=shift), [Change(Form.SHIFTED, node.operand, node, (shift,))]
        )


def of_matrix(event: Event) -> RootCause:
    node, matrices = event.node, event.operand().astype(np.float64)
    needs = node.traits.domain.matrix if node.traits.domain else ""
    is_symmetric = needs == "definite"
    spectra = (
        np.linalg.eigvalsh(matrices) if is_symmetric else np.linalg.svd(matrices, compute_uv=False)
    )
    spectra = np.sort(spectra.reshape(-1, spectra.shape[-1]))
    largest = np.abs(spectra).max(axis=1)
    gaps = np.diff(spectra).min(axis=1, initial=math.inf) if needs == "distinct" else spectra[:, 0]
    worst = np.nan_to_num(gaps / largest).argmin()
    low, high = float(gaps[worst]), float(largest[worst])
    # Each entry is rounded, so the eigenvalues are known only this well.
    blur = 2.0**-FLOAT32.mantissa_bits * (high or 1)
    key = "repeated" if needs == "distinct" else "indefinite" if low < -100 * blur else "singular"
    why = [say(key, op=node, low=low, high=high, size=matrices.shape[-1], needs=say(needs))]
    if key != "singular":
        return RootCause(why, advice=say(f"{key}_advice"))
    first = math.ceil(math.log10(100 * blur))
    jitters = (10.0**power for power in range(first, first + 3))
    remedies = [
        Rewrite(say("jitter", op=node, jitter=j), [Change(Form.JITTERED, node.operand, node, (j,))])
        for j in jitters
    ]
    return RootCause(why, remedies)


def of_growth(step: Step, growth: Growth | None) -> RootCause:
    if growth is None:
        return RootCause()
    value, node = growth.value, growth.value.node
    why = say(f"grows_{growth.kind}", growth=growth, op=node, variable=step.by_parameter.get(value))
    match growth.kind:
        case "input":
            return _of_input(step, growth)
        case "weights":
            return RootCause([why], advice=say("smaller_weights"))
        case "state":
            return RootCause([why], advice=say("decay_state"), at=growth.ops[0])
        case "pole":
            return RootCause([why], list(_shifted(node)), at=node)
        case "product":
            return RootCause([why], list(stable_forms(node)), say("logs_summed"), node)
        case "exponential":
            named = before_constants(node.operand)
            clamps = [
                Rewrite(
                    say("clamp", value=named, limit=n), [Change(Form.CLAMPED, named, None, (-n, n))]
                )
                for n in _EXPONENT_LIMITS
            ]
            return RootCause([why], [*stable_forms(node), *clamps], at=node)
    gain, *gates = growth.ops
    subject = say("the_gradient" if gain.origin.backward else f"the_{growth.kind}_value")
    bound = say("passed_by", op=gates[0]) if gates else say("unbounded")
    why = say(why.key, **why.facts, subject=subject, gain=gain, bound=bound)
    if gain.origin.backward or growth.kind == "depth":
        return RootCause([why], advice=say(f"tame_{growth.kind}"), at=gain)
    return RootCause(
        [why], [Rewrite(say("bound_state", op=node), [Change(Form.BOUNDED, value)])], at=gain
    )


def _of_input(step: Step, growth: Growth) -> RootCause:
    name = step.batch[growth.value]
    if growth.outliers:
        limit = 10.0 ** math.ceil(math.log10(2 * growth.start))
        clip = Change(Form.CLAMPED, growth.value, None, (-limit, limit))
        why, remedy = (
            say("outlier", name=name, growth=growth),
            Rewrite(say("clip_input", name=name, limit=limit), [clip]),
        )
        return RootCause([why], [remedy], input=name)
    return RootCause(
        [say("grows_input", name=name, growth=growth)],
        normalising(step, growth.value),
        say("normalise", name=name),
        input=name,
    )


def normalising(step: Step, value: Value) -> list[Rewrite]:
    wording = say("normalise", name=step.batch[value])
    return [Rewrite(wording, [Change(Form.NORMALISED, value)])] * source(value).is_floating
