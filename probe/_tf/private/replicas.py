"""A branch that all replicas take together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from probe._core.patching import unconverted

Branch = Callable[[], object]


def cond_together(condition: tf.Tensor, if_true: Branch, if_false: Branch) -> None:
    """`condition` is the same on each replica. A branch may update mirrored variables."""

    @unconverted
    def across(strategy: Any, condition: Any, if_true: Any, if_false: Any) -> None:
        on_each = strategy.extended.call_for_each_replica
        _cond(
            strategy.experimental_local_results(condition)[0],
            lambda: on_each(_run, args=(if_true,)),
            lambda: on_each(_run, args=(if_false,)),
        )

    if tf.__internal__.distribute.strategy_supports_no_merge_call():
        _cond(condition, if_true, if_false)
    else:
        # Such an update is a merge_call, which cannot leave a cond that one replica began.
        tf.distribute.get_replica_context().merge_call(across, (condition, if_true, if_false))


def _cond(condition: tf.Tensor, if_true: Branch, if_false: Branch) -> None:
    tf.cond(condition, lambda: _run(if_true), lambda: _run(if_false))


@unconverted
def _run(branch: Branch) -> None:
    branch()
