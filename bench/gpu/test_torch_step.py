"""PyTorch's step of `python -m bench.gpu`, tiny and on the CPU. No time is judged."""

import math

import pytest
import torch

from bench import shapes
from bench.gpu import report, sizes, torch_step, torch_transformer


def test_the_model_has_the_weights_of_gpt2():
    with torch.device("meta"):
        model = torch_transformer.Transformer(sizes.GPT2)
    counts = sorted(parameter.numel() for parameter in model.parameters())
    assert counts == sorted(map(math.prod, shapes.gpt2()))


@pytest.mark.filterwarnings("error:probe")
def test_every_record_is_logged_and_each_target_is_judged():
    step = torch_step.measure(sizes.TINY, "cpu", 0, 2)
    targets = report.step_targets(step, "GPT-2 in PyTorch")
    assert [target["worst"].startswith("adds") for target in targets] == [True, True]
