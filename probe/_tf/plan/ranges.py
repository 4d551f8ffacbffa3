"""How large the values get that each layer would hold in 16 bits, forward and backward."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Collection, Iterator
from typing import NamedTuple

from probe._analysis.thresholds import MASK_SIZE
from probe._core.formats import Format
from probe._core.text import number
from probe._explain.engine.measures import peak_of
from probe._explain.engine.replayer import Event
from probe._explain.limits import GOOD_GRADIENT, PLAN_HEADROOM
from probe._explain.program.graph import HALVES, Node, Value, downstream, source
from probe._explain.program.traits import Does
from probe._explain.wording.places import op_name
from probe._tf.plan.boundaries import Boundaries
from probe._tf.plan.tree import OUTSIDE
from probe._tf.plan.trial import Trial
from probe._tf.private import layer_kinds
from probe._tf.private.compiling import KERAS_SCALE

_HIGHEST_SCALE = 2.0**100
_INPUT = "its input reaches"
_KEEPS_A_MASK = Does.ADDS | Does.SUBTRACTS | Does.MULTIPLIES | Does.NEGATES | Does.PICKS_EXTREME
_KEEPS_A_MASK |= Does.MOVES | Does.CASTS | Does.PASSES_ON


class Peak(NamedTuple):
    size: float
    subject: str
    """Goes before the size, in a sentence."""
    is_scaled: bool
    is_steady: bool
    """A constant or a mask, which another batch will not make larger."""


class Ranges:
    """Measured in one float32 replay, so that no overflow hides those after it."""

    def __init__(self, trial: Trial, boundaries: Boundaries, form: Format) -> None:
        self._trial, self._boundaries, self._form = trial, boundaries, form
        step = trial.step
        self.nodes: dict[int, list[Node]] = collections.defaultdict(list)
        """Each group's 16-bit ops."""
        for node in step.nodes:
            if node.is_half and not self._widens_outputs(node):
                self.nodes[boundaries.leaders[trial.owner(node)]].append(node)
        self._sizes: dict[Value, float] = {}
        self._peaks: dict[int, list[Peak]] = collections.defaultdict(list)
        if form.name == "float16":  # bfloat16 has float32's range
            trial.replayer(1.0).run(
                "measuring every op's range", observers=[self], until="gradients"
            )
            self._collect()
        self._lowest_scale = self._find_lowest_scale()

    def __call__(self, event: Event) -> None:
        node = event.node
        if not node.is_half:
            return
        given = zip(node.inputs, event.inputs, strict=True)
        fresh = [(v, tensor) for v, tensor in given if v not in self._sizes]
        for value, tensor in [*fresh, *zip(node.outputs, event.results, strict=False)]:
            if value.dtype in HALVES:
                self._sizes[value] = max(self._sizes.get(value, 0), peak_of(event.array(tensor)))

    def too_large(self) -> dict[int, str]:
        """The groups that overflow, or lack headroom, each with the reason."""
        return self._reasons(math.inf)

    def nearly_too_large(self) -> dict[int, str]:
        """Those that lack headroom. What is already inf in a run that agrees does no harm."""
        return self._reasons(self._form.max)

    def loss_scale(self, wide: Collection[int]) -> float:
        """A sound scale while these groups are in float32: as Keras's, if that suits."""
        if self._form.name != "float16":
            return 1.0
        narrow = (peaks for group, peaks in self._peaks.items() if group not in wide)
        largest = max((p.size for peaks in narrow for p in peaks if p.is_scaled), default=0)
        if not largest:
            return KERAS_SCALE
        wanted = min(max(KERAS_SCALE, GOOD_GRADIENT / largest), _HIGHEST_SCALE)
        return max(self._lowest_scale, self._scale_for(largest, at_most=wanted))

    def _scale_for(self, gradient: float, at_most: float) -> float:
        return 2.0 ** math.floor(math.log2(min(at_most, self._form.max / PLAN_HEADROOM / gradient)))

    def _find_lowest_scale(self) -> float:
        """Gradients that are too large in most layers call for a scale under 1, not for float32."""
        if layer_kinds.in_keras_2(self._boundaries.tree.layers[0]):
            return 1.0  # Its scaler stops there.
        each = ([p.size for p in peaks if p.is_scaled] for peaks in self._peaks.values())
        largest = [max(sizes) for sizes in each if any(sizes)]
        is_loss_large = largest and statistics.median_low(largest) > self._form.max
        return self._scale_for(max(largest), at_most=1) if is_loss_large else 1 / PLAN_HEADROOM

    def _allowed(self, peak: Peak) -> float:
        room = 1 if peak.is_steady else PLAN_HEADROOM
        return self._form.max / room / (self._lowest_scale if peak.is_scaled else 1)

    def _reasons(self, ceiling: float) -> dict[int, str]:
        limit, reasons = self._form.max, {}
        for group, peaks in self._peaks.items():
            risky = [peak for peak in peaks if self._allowed(peak) < peak.size <= ceiling]
            if risky and group in self._boundaries.groups:
                # The forward pass comes first, and its first op to overflow is the cause.
                peak = min(risky, key=lambda peak: (peak.size <= limit, peak.is_scaled))
                size = max(p.size for p in risky if p.subject == peak.subject)
                near = f", within {PLAN_HEADROOM}x of overflow" * (size <= limit)
                is_mask = peak.is_steady and peak.subject == _INPUT
                subject = "it is given a mask or a constant of" if is_mask else peak.subject
                reasons[group] = f"{subject} {number(size)}{near}"
        return reasons

    def _collect(self) -> None:
        scaled = downstream([self._trial.scale])
        steady = self._steady()
        for group, value, subject in self._held():
            size = self._sizes.get(value) or self._sizes.get(source(value), 0)
            self._peaks[group].append(Peak(size, subject, value in scaled, value in steady))

    def _held(self) -> Iterator[tuple[int, Value, str]]:
        trial, tree, leaders = self._trial, self._boundaries.tree, self._boundaries.leaders
        values = trial.traced.program.values
        # A layer holds what it is given and what its sublayers return, even with no op on them.
        for call in trial.calls.made:
            if not tree.is_graph(call.layer) and layer_kinds.autocasts(tree.layers[call.layer]):
                for value in values(call.inputs):
                    yield leaders[call.layer], value, _INPUT
        for group, nodes in self.nodes.items():
            for node in nodes:
                is_backward = node.origin.backward
                given = "its output's gradient reaches" if is_backward else _INPUT
                for value in node.inputs:
                    if value.dtype in HALVES and trial.owner(value.node) != trial.owner(node):
                        yield group, value, given
                for value in node.outputs:
                    if value.dtype in HALVES:
                        yield group, value, self._subject(node)
        for call in trial.calls.made:
            if call.caller != OUTSIDE and not tree.is_graph(call.caller):
                for value in values(call.outputs):
                    name = tree.layers[call.layer].name
                    yield leaders[call.caller], value, f"the output of {name} reaches"

    def _subject(self, node: Node) -> str:
        origin = source(node.outputs[0]).node
        if origin.constant:
            return "a constant is"
        if node.does(Does.CASTS) and not node.origin.backward:
            is_weight = origin.does(Does.READS)
            return "a weight reaches" if is_weight else _INPUT
        return f"{op_name(node)} reaches"

    def _steady(self) -> set[Value]:
        step = self._trial.step
        fixed = self._sizes.keys() - downstream(step.main.parameters)
        masks = {value for value in fixed if self._sizes[value] >= MASK_SIZE}
        for node in step.nodes:
            masked = [value for value in node.inputs if value in masks]
            # A large constant that multiplies an activation is a gain, not a mask.
            is_gain = node.does(Does.MULTIPLIES) and not step.learned.isdisjoint(
                set(node.inputs) - masks
            )
            if masked and node.does(_KEEPS_A_MASK) and not is_gain:
                masks.update(node.outputs)
        return fixed | masks

    def _widens_outputs(self, node: Node) -> bool:
        """A loss's own cast to float32, or its gradient. It holds what the last layer does."""
        forward = node.forward
        is_widening = forward.does(Does.CASTS) and forward.outputs[0].dtype == "float32"
        return is_widening and self._trial.owner(node) == OUTSIDE
