"""Learning how long the sum of the replicas' gradients is, from the step's own all-reduce.

What goes into it and what comes out are both recorded. Their ratio then corrects the norm of the
recorded gradients, whatever factor the step has multiplied those by on the way.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from probe._core.patching import Interceptor, argument
from probe._core.warn import WarnOnce
from probe._core.weak import weakly
from probe._keras import keras_parts
from probe._tf.private import graphs, names

Method = Callable[..., Any]
Weak = Callable[[], Any]
_MOST_EARLIER = 1 << 12


class _Replica:
    def __init__(self) -> None:
        self.recorded: list[Weak] = []
        self.earlier = collections.deque[tuple[Weak, Weak]](maxlen=_MOST_EARLIER)
        """What the user has reduced since the last step's end: each part and its total."""
        self.is_in_optimizer = self.is_summed_by_hand = False


class Sums:
    """`write` is given one replica's parts, their totals, and whether its step is about to end."""

    def __init__(
        self, write: Callable[[Sequence[Any], Sequence[Any], bool], None], warn: WarnOnce
    ) -> None:
        self._write, self._warn = write, warn
        self._replicas: dict[int, _Replica] = collections.defaultdict(_Replica)

    def interceptors(
        self, packages: list[ModuleType], is_ours: Callable[[Any], bool]
    ) -> list[tuple[Any, str, Interceptor]]:
        def reduce(method: Method, optimizer: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
            # Gradients that are being accumulated are not summed until the last of their steps.
            is_of_step = not getattr(optimizer, "gradient_accumulation_steps", None)
            if not is_of_step or (replica := self._replica()) is None:
                return method(optimizer, pairs, *args, **kwargs)
            pairs, replica.is_in_optimizer = list(pairs), True
            try:
                totals = list(method(optimizer, pairs, *args, **kwargs))
            finally:
                replica.is_in_optimizer = False
            with self._warn.on_failure("record the replicas' sum"):
                if not replica.is_summed_by_hand and is_ours(optimizer):
                    self._write([g for g, _ in pairs], [g for g, _ in totals], False)
            return totals

        ways = ("_all_reduce_sum_gradients", "aggregate_gradients", "_aggregate_gradients")
        owners = [
            found for each in packages for found in keras_parts.optimizer_methods(each, *ways)
        ]
        by_hand = (tf.distribute.ReplicaContext, "all_reduce", self._all_reduce)
        return [by_hand, *((cls, name, reduce) for cls, name in owners)]

    def before_end(self, gradients: Iterable[Any], *, are_totals: bool) -> None:
        if (replica := self._replica()) is None:
            return
        names.SUMS.works()
        present = [gradient for gradient in gradients if gradient is not None]
        totals = {id(part()): total() for part, total in replica.earlier}
        totals |= {id(total()): total() for _, total in replica.earlier}
        found = [(g, g if are_totals else totals.get(id(g))) for g in present]
        found = [pair for pair in found if pair[1] is not None]
        replica.earlier.clear()
        replica.is_summed_by_hand = bool(found)
        replica.recorded = [] if found else list(map(weakly, present))
        if found:
            self._write([part for part, _ in found], [total for _, total in found], True)

    def are_awaited(self) -> bool:
        """Whether the step that is ending has yet to add up its gradients."""
        return (replica := self._replica()) is not None and not replica.is_summed_by_hand

    def _replica(self) -> _Replica | None:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return None
        replica = self._replicas[graphs.replica_id()]
        return None if replica.is_in_optimizer else replica

    def _all_reduce(self, method: Method, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(context, *args, **kwargs)
        with self._warn.on_failure("record the replicas' sum"):
            if replica := self._replica():
                parts, totals = map(tf.nest.flatten, (argument(args, kwargs, 1, "value"), result))
                if {id(each()) for each in replica.recorded}.isdisjoint(map(id, parts)):
                    replica.earlier += zip(map(weakly, parts), map(weakly, totals), strict=True)
                else:
                    replica.is_summed_by_hand = True
                    self._write(parts, totals, False)
        return result
