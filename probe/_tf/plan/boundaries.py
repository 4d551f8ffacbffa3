"""From a choice of float32 layers to a layout, with the casts that its boundaries need."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from probe._tf.plan.calls import Call
from probe._tf.plan.layout import Layout, Setting
from probe._tf.plan.tree import OUTSIDE, Tree
from probe._tf.private import layer_kinds


class Boundaries:
    """Layers are chosen in groups, each known by its leader. `base` is the policy as it is.

    Until `calls` are known, each layer is taken to be called by its parent.
    """

    def __init__(
        self, tree: Tree, base: Layout, half: str, calls: Sequence[Call] | None = None
    ) -> None:
        self.tree, self.base, self.half = tree, base, half
        if calls is None:
            calls = [Call(number, tree.parents[number], [], 2) for number in tree]
        self.callers: dict[int, set[int]] = collections.defaultdict(set)
        for call in calls:
            self.callers[call.layer].add(call.caller)
        self._takes_several = {call.layer for call in calls if call.float_arguments > 1}
        self._feed_bare_ops = {
            tree.number_of(feeder)
            for number in filter(tree.is_graph, tree)
            for feeder in layer_kinds.feeding_bare_ops(tree.layers[number])
        }
        self.leaders = tree.leaders(set(self.callers))
        movable = [OUTSIDE, *(number for number in tree if base[number].dtype == half)]
        self.groups = list(dict.fromkeys(self.leaders[number] for number in movable))
        """Those that the policy puts in 16 bits."""

    def closed(self, wide: Collection[int]) -> set[int]:
        """`wide`, and the groups that must go to float32 with it."""
        result, leaders = set(wide), self.leaders
        while True:
            needed = set()
            for number, callers in self.callers.items():
                # A shared layer returns one dtype to all of its callers.
                sharing = {
                    leaders[c] for c in callers if c != OUTSIDE and not self.tree.is_graph(c)
                }
                needed |= sharing if sharing & result else set()
                # Keras saves one policy for the whole of a layer of its own.
                parent = self.tree.parents[number]
                if leaders[number] in result and self._is_stock_layer(parent):
                    needed.add(leaders[parent])
            if needed <= result:
                return result
            result |= needed

    def layout(self, wide: Collection[int], *, half_outputs: bool = False) -> Layout:
        """With `half_outputs`, the code outside the model gets 16 bits whatever the layers give."""
        closed = self.closed(wide)
        moved = {n for n in self.tree if self.leaders[n] in closed and self._is_half(n)}
        moved |= closed & {OUTSIDE}
        return tuple(self._setting(number, moved, half_outputs) for number in self.tree)

    def _setting(self, number: int, moved: set[int], half_outputs: bool) -> Setting:
        base, callers = self.base[number], self.callers.get(number, set())
        # Where nothing has moved, the model's own code already deals with the dtypes.
        givers = [n for n in self._givers(number) if self.base[n].dtype]
        outputs = base.outputs
        if moved & {*givers, *callers}:
            takers = [c for c in callers if self._needs_own_dtype(c, number, moved, half_outputs)]
            wanted = {self._dtype(caller, moved) for caller in takers}
            outputs = "float32" if "float32" in wanted else self.half if wanted else None
            if all(self._dtype(giver, moved) == outputs for giver in givers):
                outputs = None
        if self.tree.is_graph(number):
            # It computes nothing itself, and `compile` adds a loss scaler by its policy.
            return Setting(base.dtype, "float32" if moved & {*givers} else base.inputs, outputs)
        inputs = base.inputs
        if moved & {number, *(n for caller in callers for n in self._givers(caller))}:
            inputs = self._input_cast(number, moved)
        return Setting(base.dtype and self._dtype(number, moved), inputs, outputs)

    def _input_cast(self, number: int, moved: set[int]) -> str | None:
        layer, dtype = self.tree.layers[number], self._dtype(number, moved)
        callers = self.callers.get(number, set())
        if all(c != OUTSIDE and not self.tree.is_graph(c) for c in callers) and all(
            self._dtype(caller, moved) == dtype for caller in callers
        ):
            return None
        if layer_kinds.is_op_layer(layer):
            return dtype
        if layer_kinds.autocasts(layer):
            is_partial = layer_kinds.in_keras_2(layer) and number in self._takes_several
            return dtype if is_partial else None
        # It asked not to have its inputs narrowed. Keras's own such layers widen them themselves.
        return dtype if dtype == "float32" and not layer_kinds.is_stock(layer) else None

    def _needs_own_dtype(
        self, caller: int, number: int, moved: set[int], half_outputs: bool
    ) -> bool:
        if caller == OUTSIDE:
            return caller in moved or half_outputs
        return not self.tree.is_graph(caller) or (caller in moved and number in self._feed_bare_ops)

    def _givers(self, number: int) -> list[int]:
        """The layers that may have made a tensor which this one passes on."""
        if not self.tree.is_graph(number):
            return [number]
        called = [n for n, callers in self.callers.items() if number in callers]
        return [number, *(giver for n in called for giver in self._givers(n))]

    def _dtype(self, number: int, moved: set[int]) -> str:
        return self.half if self._is_half(number) and number not in moved else "float32"

    def _is_half(self, number: int) -> bool:
        return number == OUTSIDE or self.base[number].dtype == self.half

    def _is_stock_layer(self, number: int) -> bool:
        is_layer = number != OUTSIDE and not self.tree.is_graph(number)
        return is_layer and layer_kinds.is_stock(self.tree.layers[number])
