"""The kinds of remedy. Each is data, and can try itself on the step."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from probe._explain.engine import measures
from probe._explain.engine.framework import OpFailed
from probe._explain.engine.replayer import Replayer, Until
from probe._explain.engine.scales import good_scale
from probe._explain.evidence.damage import is_constant
from probe._explain.evidence.examination import Examination, Replays, freed_of_the_past
from probe._explain.evidence.growth import Sizes, role_of
from probe._explain.limits import STARVED, USUAL_SCALE
from probe._explain.mend.judging import Harmed, is_mended, is_same_model, shortfall
from probe._explain.mend.search import must_stay_wide
from probe._explain.mend.training import train_on
from probe._explain.program.changes import Change, Form
from probe._explain.program.graph import FLOAT16, Node, Value, constant_in
from probe._explain.program.step import Variable
from probe._explain.wording.phrase import Phrase, say
from probe._explain.wording.places import layer_of
from probe._findings.parts import Remedy

_STEPS_TRIED = 8


class Fix(NamedTuple):
    """What to `change`. One that was tried is verified, unless it falls short by `lack`."""

    change: Phrase | None
    remedy: Remedy | None = None
    lack: Phrase | None = None
    other_way: Phrase | None = None
    remarks: tuple[Phrase | None, ...] = ()

    @property
    def is_verified(self) -> bool:
        return self.remedy is not None and self.lack is None

    def adding(self, *remarks: Phrase | None) -> Fix:
        return self._replace(remarks=(*self.remarks, *remarks))


class Proposal(Protocol):
    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        """None if it does not take the harm away."""


def best_of(exam: Examination, proposals: Iterable[Proposal], harmed: Harmed) -> Fix | None:
    """The first that is verified, or else the first that takes the harm away."""
    partial = None
    for proposal in proposals:
        fix = proposal.tried(exam, harmed)
        if fix and fix.is_verified:
            return fix
        partial = partial or fix
    return partial


def _trial(exam: Examination, replayer: Replayer) -> Replays:
    """A large step whose loss was spoiled goes only as far as the loss."""
    until: Until = "loss" if measures.LOSS in exam.spoiled and exam.is_large else "gradients"
    return Replays(replayer, until=until)


@dataclass(frozen=True)
class Rewrite:
    """Compute something else, in every repeated block. `is_exact` if it is the same on paper."""

    wording: Phrase
    changes: Sequence[Change]
    is_exact: bool = False

    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        try:
            return self._tried(exam, harmed)
        except OpFailed:
            return None

    def _tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        twins = (twin for change in self.changes for twin in self._twins(exam, change))
        changes = tuple(twin for twin in twins if twin.value in exam.step.behind_loss)
        if not changes:  # only the forward pass can be changed
            return None
        trial = Replays(exam.given.but(changes=changes))
        sizes = measures.gradient_norms(trial.measured)
        before = measures.gradient_norms(exam.exact)
        floor = STARVED * max(sizes.values(), default=0)
        # It must not hide the fault by stopping a gradient, nor leave one stopped that was harmed.
        wanted = [name for name in sizes if name in harmed or not before.get(name, 0) <= floor]
        if not is_mended(trial, {}) or any(sizes[name] <= floor for name in wanted):
            return None
        if exam.ruined and _ruins_the_update(trial):
            return None
        if self.is_exact and not is_same_model(trial.finer.exact, exam.finer.exact):
            return None
        ops = tuple(exam.step.framework.name_of(c.user or c.value.node) for c in changes)
        remedy = Remedy(ops=ops, form=changes[0].form.name.lower(), numbers=changes[0].numbers)
        return Fix(self.wording, remedy, shortfall(trial) or shortfall(trial.finer))

    @staticmethod
    def _twins(exam: Examination, change: Change) -> list[Change]:
        step, node = exam.step, change.user or change.value.node
        if not node.inputs or change.form is Form.FILLED:
            return [change]
        alike = [other for other in step.nodes if other.name == node.name]
        # One line may hold the same op several times; a twin is the same one in its own turn.
        twins = [other for other in alike if role_of(step, other) == role_of(step, node)]
        if change.user:
            index = node.inputs.index(change.value)
            return [change._replace(value=twin.inputs[index], user=twin) for twin in twins]
        index = node.outputs.index(change.value)
        is_own = [t for t in twins if t is node or t.origin.layers != node.origin.layers]
        chosen = twins if change.form in (Form.BOUNDED, Form.LEAKY) else is_own
        return [change._replace(value=twin.outputs[index]) for twin in chosen]


def _ruins_the_update(trial: Replays) -> bool:
    """The traced optimizer is given the gradients of the changed step."""
    given = trial.native.gradients
    forced = {g.values: tensor for g, tensor in given.items() if g.values and not g.indices}
    replayer = trial.replayer.but(changes=(), forced=forced)
    ruined = measures.newly_non_finite(replayer, replayer.run("trying a fix", replayer.narrow))
    return any(variable.trainable or variable.owner == "optimizer" for variable in ruined)


@dataclass(frozen=True)
class OtherConstant:
    """The same constant elsewhere is most often the same line, in a repeated block."""

    node: Node
    constant: float

    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        value, limit = self.node.outputs[0], abs(self.constant)
        written = np.asarray(constant_in(value))
        # Only the entries that lie beyond it change: a mask's zeros stay.
        is_lost = (
            np.abs(written) > limit if limit > 1 else (np.abs(written) < limit) & (written != 0)
        )
        other = np.where(is_lost, np.copysign(limit, written), written)
        twins = (node.outputs[0] for node in exam.step.nodes if is_constant(node))
        forced = {
            twin: exam.given.kernels.tensor(other, "float32")
            for twin in twins
            if twin.dtype == value.dtype and np.array_equal(constant_in(twin), written)  # type: ignore[arg-type]
        }
        trial = _trial(exam, exam.given.but(forced=forced))
        if not is_mended(trial, harmed):
            return None
        # A mask or an epsilon may change its size. A gain may not: that makes another model.
        after, before = (
            measures.measure(exam.step, each.given.run_wide(trial.until)) for each in (trial, exam)
        )
        remedy = Remedy(ops=(exam.step.framework.name_of(self.node),), constant=self.constant)
        wording = say("other_constant", dtype=value.dtype, constant=self.constant)
        return Fix(wording, remedy, shortfall(trial)) if is_same_model(after, before) else None


@dataclass(frozen=True)
class Widen:
    """Run the layers of these ops in the wider format, and as many more as it takes.

    Ops outside any layer count as one more, with no name. `subject` is the op to cast before.
    """

    nodes: Sequence[Node]
    subject: Phrase
    is_finer: bool = False

    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        step, twins = exam.step, exam.step.framework.with_twins
        given = exam.given.but(is_finer=self.is_finer)
        owners = {node: layer_of(node) for node in given.narrow if not node.origin.optimizer}
        paths = twins([layer_of(node) for node in self.nodes])

        def rehearsal(wide: Iterable[str]) -> Replays:
            """In the one trace. It misses the casts that a layer's new dtype would add."""
            inside = tuple(f"{path}/" for path in wide if path in layers)
            nodes = (n for n, path in owners.items() if path in wide or path.startswith(inside))
            return _trial(exam, given.but(widened=frozenset(nodes)))

        @functools.cache
        def is_faulty(wide: frozenset[str]) -> bool:
            return not is_mended(rehearsal(wide), harmed)

        layers = {"/".join(path) for path, _ in step.layer_calls if len(path) > 1}
        trial = rehearsal(paths) if self.is_finer else _with_float32(exam, paths)
        if trial and not is_mended(trial, harmed):
            paths = twins([*paths, *_out_of_range(exam, owners)])
            # Layers far from the fault have the better claim to stay as they are.
            first = self.nodes[0].forward.order
            by_distance = sorted(owners, key=lambda node: -abs(node.forward.order - first))
            others = [] if exam.is_large else twins([owners[node] for node in by_distance])
            more = must_stay_wide(others, paths, is_faulty)
            paths = twins([*paths, *reversed(more or {})])
            trial = rehearsal(paths) if self.is_finer else _with_float32(exam, paths)
        if not trial or not is_mended(trial, harmed):
            return None
        bare = [n for n in trial.given.widened if "" in paths and not n.origin.layers]
        named = tuple(filter(None, paths))
        remedy = Remedy(layers=named, ops=tuple(sorted(map(trial.step.framework.name_of, bare))))
        key = "widen_both" if named and bare else "widen_layers" if named else "widen_ops"
        wording = say(key, layers=named, op=self.subject, wide=given.wide_name)
        return Fix(wording, remedy, shortfall(trial))


def _with_float32(exam: Examination, paths: list[str]) -> Replays | None:
    exam.given.progress.stage("changing the layers' dtype")
    if changed := exam.step.framework.with_float32(paths):
        step, widened = changed
        replayer = Replayer(step, exam.given.progress, widened=frozenset(widened))
        return _trial(exam, freed_of_the_past(replayer))
    return None


def _out_of_range(exam: Examination, owners: dict[Node, str]) -> list[str]:
    """Every layer that holds a value too large for float16. As written, one hides the rest."""
    sizes = Sizes()
    exam.replayer.run("measuring every op's range", observers=[sizes], until="loss")
    large = {v for v, size in sizes.peaks.items() if v.dtype == "float16" and size > FLOAT16.max}
    nodes = (node for node in exam.step.nodes if node in owners and not node.origin.backward)
    return [owners[node] for node in nodes if large.intersection([*node.inputs, *node.outputs])]


@dataclass(frozen=True)
class WideVariables:
    """Whatever comes after the gradients then runs in float32, and is stored in it."""

    wording: Phrase
    variables: Sequence[Variable]

    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        later = exam.step.halves - {value.node for value in exam.step.behind_gradients}
        trial = _trial(exam, exam.given.but(widened=later))
        remedy = Remedy(variables=tuple(variable.name for variable in self.variables))
        return Fix(self.wording, remedy, shortfall(trial)) if is_mended(trial, {}) else None


@dataclass(frozen=True)
class LargerScale:
    """Scale the gradient that the backward pass starts from. The reference is scaled with it."""

    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        step, now = exam.step, exam.scale
        seed: Value | None = next((node.outputs[0] for node in step.nodes if node.is_seed), None)
        largest = max((measures.peak_of(a) for name in harmed for a in exam.exact[name]), default=0)
        if seed is None or seed.size is None or len(step.objectives) != 1 or not largest:
            return None
        best, fix = good_scale(largest), None
        for factor in [*[USUAL_SCALE / now] * (now < USUAL_SCALE < now * best), best]:
            forced = {seed: exam.given.kernels.tensor(np.full(seed.shape, factor), "float32")}  # type: ignore[arg-type]
            trial = _trial(exam, exam.replayer.but(forced=forced))
            if not trial.settled.safe and is_mended(trial, harmed):
                key = "raise_scale" if now > 1 else "scale_the_loss"
                wording = say(key, bits=round(math.log2(now * factor)))
                fix = Fix(
                    wording, Remedy(loss_scale=now * factor), shortfall(trial), say("or_bfloat16")
                )
                if fix.is_verified:
                    break
        return fix


@dataclass(frozen=True)
class LowerRate:
    factor: float

    def tried(self, exam: Examination, harmed: Harmed) -> Fix | None:
        losses = list(train_on(exam.replayer, [{}] * _STEPS_TRIED, pace=self.factor))
        if not (np.isfinite(losses).all() and losses[-1] < losses[0]):
            return None
        remedy = Remedy(form="slower", numbers=(self.factor,))
        return Fix(
            say("lower_rate_by", times=1 / self.factor),
            remedy,
            shortfall(Replays(exam.replayer, exam.native)),
        )
