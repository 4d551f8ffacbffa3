"""Runs the Python in the README and the docs, and follows their links."""

import re
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def what_the_pages_assume():
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=256.0)
    loss_fn = keras.losses.MeanSquaredError()
    model.compile(optimizer, loss_fn)
    x = tf.random.normal((64, 8))
    y = x[:, :1]
    for logdir in ("runs/a", "runs/b"):
        model.fit(x, y, batch_size=8, callbacks=[probe.Callback(logdir=logdir)], verbose=0)

    def gradients(x, y):
        with tf.GradientTape() as tape:
            loss = loss_fn(y, model(x))
            scaled = optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, model.trainable_variables)

    @tf.function
    def step(x, y):
        loss, grads = gradients(x, y)
        optimizer.apply(grads, model.trainable_variables)
        return loss

    loss, grads = gradients(x, y)
    run = probe.load("runs/a")
    return {"keras": keras, "np": np, "tf": tf, "probe": probe, **locals()}


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs_without_a_warning_from_probe(page, tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)))
    runpy.run_path(str(script), what_the_pages_assume())
    assert [w.message for w in recwarn if str(w.message).startswith("probe:")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_everything_public_is_in_the_reference():
    page = (ROOT / "docs" / "reference.md").read_text()
    members = [name for name in [*vars(probe.Run), *probe.Run.__annotations__] if name[0] != "_"]
    assert [
        name for name in [*probe.__all__, *members] if not re.search(rf"[`.]{name}\b", page)
    ] == []
