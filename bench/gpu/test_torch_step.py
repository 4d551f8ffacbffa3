"""PyTorch's step of `python -m bench.gpu`, tiny and on the CPU. No time is judged."""

import math

import pytest
import torch

from bench import shapes
from bench.gpu import report, torch_step, torch_transformer


def test_the_model_has_the_weights_of_gpt2():
    with torch.device("meta"):
        model = torch_transformer.Transformer(torch_transformer.GPT2)
    sizes = sorted(parameter.numel() for parameter in model.parameters())
    assert sizes == sorted(map(math.prod, shapes.gpt2()))


@pytest.mark.filterwarnings("error:probe")
def test_every_record_is_logged_and_each_target_is_judged():
    step = torch_step.measure(torch_transformer.TINY, "cpu", 0, 2)
    targets = report.step_targets(step, "GPT-2 in PyTorch")
    assert [target["worst"].startswith("adds") for target in targets] == [True, True]
