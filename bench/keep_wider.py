"""Is it worth keeping the layers that probe names? python -m bench.keep_wider RUN

RUN is a recording of bench/finetune.py with a block format. Each layer's matrix and input go
through torchao, but for those that are kept. The batches are ones that the recording did not see.
"""

import contextlib
import random
import sys
from collections.abc import Collection, Iterator

import numpy as np
import torch

from bench import finetune
from bench.scaled import round_trip
from probe._report.model.report import make_report
from probe._run import data_of

_DRAWS, _BATCHES = 8, 4


class FakeQuantised:
    def __init__(self, layers: Collection[str], target: str) -> None:
        self._model, self._target = finetune.pretrained().eval(), target
        self._layers = {name: self._model.get_submodule(name) for name in layers}
        self._narrow = {name: self._matrix(layer) for name, layer in self._layers.items()}
        self._tokens = finetune.batches()[-_BATCHES:].flatten(0, 1)

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        return round_trip(x.reshape(-1, x.shape[-1]).contiguous(), self._target).view(x.shape)

    def _matrix(self, layer: torch.nn.Module) -> torch.Tensor:
        return self._rounded(layer.weight.data)

    @contextlib.contextmanager
    def _quantising(self, name: str) -> Iterator[None]:
        layer = self._layers[name]
        wide, layer.weight.data = layer.weight.data, self._narrow[name]
        with layer.register_forward_pre_hook(lambda _, given: tuple(map(self._rounded, given))):
            yield
        layer.weight.data = wide

    def outputs(self, kept: Collection[str]) -> tuple[float, torch.Tensor]:
        """The loss, and the logarithms of the predictions."""
        with contextlib.ExitStack() as stack:
            for name in self._layers.keys() - set(kept):
                stack.enter_context(self._quantising(name))
            found = self._model(self._tokens, labels=self._tokens)
        return float(found.loss), found.logits.log_softmax(-1)


@torch.no_grad()
def main(logdir: str) -> None:
    run = data_of(logdir)
    ranked = [row for row in make_report(run).layer_errors if "weights" in row.errors]
    layers, named = [row.layer for row in ranked], [row.layer for row in ranked if row.keep_wider]
    model, rng = FakeQuantised(layers, run.target_title), random.Random(0)
    (wide_loss, wide), others = model.outputs(layers), [n for n in layers if n not in named]
    print(f"Unquantised, the loss is {wide_loss:.3f}. Of {len(layers)} layers, probe names {named}")

    def harm(kept: Collection[str]) -> tuple[float, float]:
        loss, narrow = model.outputs(kept)
        return loss - wide_loss, float((wide.exp() * (wide - narrow)).sum(-1).mean())

    # The embedding is also the output layer, and far the largest. Keeping it is the easy part.
    choices = {
        "none": [[]],
        "the named": [named],
        "as many with the largest error": [layers[: len(named)]],
        "as many others": [rng.sample(others, len(named)) for _ in range(_DRAWS)],
        "the embedding, and the rest from the others": [
            ["transformer.wte", *rng.sample(others, len(named) - 1)] for _ in range(_DRAWS)
        ],
    }
    for title, draws in choices.items():
        loss, divergence = (
            f"{np.median(each):.3f}" + f" ({min(each):.3f} to {max(each):.3f})" * (len(each) > 1)
            for each in zip(*map(harm, draws), strict=True)
        )
        print(f"keeping {title}: loss added {loss}, KL divergence {divergence}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
