"""The training step of `python -m bench.gpu`, tiny and on the CPU's handler. No time is judged."""

import jax
import numpy as np
import pytest

import probe
from bench import shapes
from bench.gpu import sizes, transformer
from bench.gpu.step import Training, measure


def test_the_model_has_the_weights_of_gpt2():
    assert sorted(transformer.weight_shapes(sizes.GPT2).values()) == sorted(shapes.gpt2())


@pytest.mark.filterwarnings("error:probe")
def test_the_logs_hold_the_steps_own_counts(tmp_path):
    size = sizes.TINY
    training = Training(size, tmp_path)
    activations = {}

    def keep(x, name):
        activations[name] = x
        return x

    def forward(weights):
        return transformer.loss_of(size, keep, training.tokens, weights), activations

    loss, activations = jax.device_get(jax.jit(forward)(training.state.weights))
    training.train("activations", 1)
    # After one step the momentum is the gradient, but for powers of two.
    factor = transformer.LOSS_SCALE / (1 - transformer.MOMENTUM)
    gradients = {name: np.array(x) * factor for name, x in training.state.momentum.items()}

    result = measure(training, 0, 3)
    assert (result["rounds"], list(result["overhead"])) == (3, ["gradients", "activations"])
    plain, run = training.finish().values()
    assert (len(plain.steps), len(run.steps)) == (20, 21)
    assert run.loss[0] == pytest.approx(loss, rel=1e-3)
    assert run.loss[-1] < run.loss[0]
    for name, gradient in gradients.items():
        stats, history = probe.scan(gradient), run[f"grad/{name}"]
        assert np.array_equal(history.histogram[0], stats.histogram)
        assert (history.zeros[0], history.max_abs[0]) == (stats.zeros, stats.max_abs)
        assert (plain[f"grad/{name}"].size == gradient.size).all()
    for name, x in activations.items():
        assert run[f"act/{name}"].norm[0] == pytest.approx(probe.scan(x).norm, rel=1e-2)
        assert (run[f"act_grad/{name}"].size == x.size).all()
        assert (run[f"act_grad/{name}"].norm > 0).all()

    training.steps_run["gradients"] += 1
    with pytest.raises(RuntimeError, match="with gradients, 320 of 336 records"):
        training.finish()
