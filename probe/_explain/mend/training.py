"""Train on for some steps from a step's state, on copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from probe._explain.engine import measures
from probe._explain.engine.replayer import Replayer
from probe._explain.program.graph import Tensor, Value


def train_on(
    replayer: Replayer,
    batches: Iterable[Mapping[Value, Tensor]],
    *,
    is_wide: bool = False,
    pace: float = 1,
    optimizer: str = "",
) -> Iterator[float]:
    """Gives each step's loss. `pace` multiplies the learning rate of `optimizer`, or of all."""
    step, kernels = replayer.step, replayer.kernels
    paced = {
        variable
        for variable, writers in step.writers.items()
        if variable.trainable and optimizer in ("", *(node.origin.optimizer for node in writers))
    }
    for batch in batches:
        result = replayer.but(forced=batch).run("training on", () if is_wide else step.halves)
        losses = measures.measure(step, result).get(measures.LOSS, [])
        yield sum(float(loss.sum()) for loss in losses)
        # An update is in proportion to the rate, whether that is a number or a schedule.
        for variable in paced & result.state.keys() if pace != 1 else ():
            start, end = map(kernels.array, (replayer.start_of(variable), result.state[variable]))
            result.state[variable] = kernels.tensor(start + pace * (end - start), variable.dtype)
        replayer = replayer.but(starts=result.state)
