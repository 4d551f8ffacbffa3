"""A PyTorch loop with a Probe in it."""

import copy
import gc
import io
import logging
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import probe
from tests import reference
from tests.on_torch.loops import (
    TOKENS,
    Net,
    as_numpy,
    assert_step,
    gradients_of,
    loss_of,
    outputs_of,
    weight_bytes,
)

pytestmark = pytest.mark.filterwarnings("error:probe")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def test_scan_takes_any_tensor():
    values = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)) * 1e-6
    for x in (values.bfloat16(), values.half().T, nn.Parameter(values)[::2], values.double()):
        reference.assert_matches(probe.scan(x), as_numpy(x))
    sparse = torch.sparse_coo_tensor([[1, 1, 3]], [1.0, 2.0, 4.0], (9,), check_invariants=True)
    assert probe.scan({"x": sparse})["x"].norm == 5
    with pytest.raises(TypeError, match=r"x\['steps'\] is int64"):
        probe.scan({"steps": torch.tensor(1)})


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_module_is_counted_once_and_in_order(reentrant, backend):
    expected, model = outputs_of(Net()), Net(reentrant=reentrant)
    called = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    if reentrant is None:
        loss_of(called)  # compiled before there was a Probe
    watcher = probe.Probe(called, activations=True)
    for _ in range(2):
        model.zero_grad()
        loss_of(called).backward()
        watcher.record()
    run = watcher.history()
    assert set(run.names) == set(expected)  # the tied head has no gradient of its own
    assert [n for n in run.names if "act/" in n] == [n for n in expected if "act/" in n]
    assert_step(run, 1, expected)


@pytest.mark.parametrize("when", ["after backward", "after unscale_", "scaler not given"])
def test_a_scaler_accumulation_and_clipping(when):
    weights = []
    for is_watched in (False, True):
        model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3)
        optimizer, log = torch.optim.AdamW(model.parameters()), []
        watcher = is_watched and probe.Probe(model, optimizer, activations="*.up", weights=True)
        for _ in range(12):
            optimizer.zero_grad()
            for half in TOKENS.chunk(2):
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(model, half) / 2
                scaler.scale(loss).backward()
            log.append((scaler.get_scale(), gradients_of(model)))
            if watcher and when != "after unscale_":
                watcher.record(loss=loss, loss_scale=scaler if when == "after backward" else None)
            scaler.unscale_(optimizer)
            if watcher and when == "after unscale_":
                watcher.record(loss=loss, loss_scale=scaler)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        weights.append(weight_bytes(model))
    assert weights[0] == weights[1]
    run = watcher.history()
    assert run.loss_scale.tolist() == [scale for scale, _ in log]
    for step, (_, gradients) in enumerate(log):
        assert_step(run, step, gradients)
    assert 0 < run.applied.sum() == optimizer.state[model.head.weight]["step"] < 12
    assert watcher.logs()["skipped_steps"] == (~run.applied).sum()
    assert run["act/blocks.0.up"].size.tolist() == [TOKENS.numel() * 16] * 12
    assert (run["update/words.weight"].size > 0).tolist() == run.applied.tolist()
    assert not [f for f in run.findings() if f.severity == "error"]


@pytest.mark.parametrize("records_first", [True, False])
def test_weights_updates_and_state(records_first):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    watcher = probe.Probe(model, weights=True)
    for _ in range(3):
        before = as_numpy(model[0].weight)
        model(torch.randn(8, 4)).exp().mean().backward()
        for call in [watcher.record, optimizer.step][:: 1 if records_first else -1]:
            call()
    after, state = as_numpy(model[0].weight), optimizer.state[model[0].weight]
    left = {"weight/0.weight": after, "update/0.weight": after - before}
    left |= {"optimizer/0.weight.exp_avg_sq": as_numpy(state["exp_avg_sq"])}
    assert_step(watcher.history(), 2, left | {"weight/1.running_var": model[1].running_var.numpy()})


def test_evaluation_leaves_no_trace_even_with_gradients_on():
    model = Net()
    watcher = probe.Probe(model, activations="head")
    for evaluations in (0, 1, 100, 0):
        with torch.no_grad():
            model(TOKENS)
        for _ in range(evaluations):
            model.eval()(TOKENS)
        (loss_of(model.train()) + loss_of(model)).backward()
        watcher.record()
    run = watcher.history()
    assert run["act/head"].size.tolist() == run["act_grad/head"].size.tolist() == [2 * 640] * 4


def test_sparse_strided_frozen_and_unused_parameters():
    model = nn.ModuleDict({"table": nn.Embedding(100, 4, sparse=True), "conv": nn.Conv2d(4, 4, 2)})
    model.update({name: nn.Linear(1, 1) for name in ("frozen", "unused", "sometimes")})
    model.conv.to(memory_format=torch.channels_last), model.frozen.requires_grad_(False)
    watcher = probe.Probe(model)
    for step in range(3):
        model.zero_grad()
        out = model.conv(model.table(torch.tensor([[[1, 1], [1, 7]]])).permute(0, 3, 1, 2))
        (out.sum() + (model.sometimes.bias.sum() if step == 1 else 0)).backward()
        watcher.record()
    run, rows = watcher.history(), model.table.weight.grad.to_dense()[[1, 7]]
    assert_step(run, 2, {"grad/table.weight": rows.numpy()})
    assert_step(run, 2, {"grad/conv.weight": as_numpy(model.conv.weight.grad)})
    assert run["grad/sometimes.bias"].present.tolist() == [False, True, False]
    (finding,) = run.findings()
    assert "unused.weight" in str(finding)
    assert "frozen" not in str(finding) + str(run.names)


def test_a_compiled_step_gains_no_graph_break():
    def graphs(is_watched):
        model, scaler, seen = Net(), torch.amp.GradScaler("cpu", 8.0), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        watcher = is_watched and probe.Probe(model, optimizer, activations=True)

        @torch.compile(backend=lambda graph, _: seen.append(graph) or graph)
        def step():
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model)
            scaler.scale(watcher.tap(loss, "loss") if watcher else loss).backward()
            if watcher:
                watcher.record(loss=loss, loss_scale=scaler)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        scaler.scale(torch.ones(()))
        torch.compiler.reset()
        for _ in range(3):
            optimizer.zero_grad()
            step()
        return len(seen), watcher

    (before, _), (after, watcher) = graphs(False), graphs(True)
    assert after == before
    run = watcher.history()
    assert (run.target, run.loss_scale.tolist()) == ("bfloat16", [8] * 3)
    assert run["act_grad/loss"].max_abs.tolist() == [8] * 3


def test_gradients_can_be_given_inside_one_graph():
    model = nn.Linear(2, 3)
    watcher = probe.Probe(model)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        watcher.record([x.expand(3, 2), None], loss=x.sum(), loss_scale=4)
        watcher.record({"some": [x]})

    step(torch.ones(2))
    run = watcher.history()
    assert (run["grad/weight"].size.tolist(), run["grad/some/0"].size.tolist()) == ([6, 0], [0, 2])
    assert (run.loss[0], run.loss_scale.tolist()) == (2, [4, 1])


def test_more_blocks_than_the_recompile_limit_are_compiled_one_by_one():
    model = Net(blocks=10)
    watcher = probe.Probe(model, activations="*.up")
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True)
    loss_of(model).backward()
    watcher.record()
    expected = {n: x for n, x in outputs_of(Net(blocks=10)).items() if n.endswith(".up")}
    assert_step(watcher.history(), 0, expected)


def test_the_model_holds_nothing_of_probes_and_probe_lets_go_of_it():
    def saved(model):
        torch.save([model, model.state_dict(), optimizer], file := io.BytesIO())
        return file.getvalue()

    model, backward = Net(), torch.autograd.backward
    optimizer = torch.optim.Adam(model.parameters())
    with probe.Probe(model, optimizer, activations=True, weights=True) as watcher:
        twin = copy.deepcopy(model)
        (loss_of(model) + loss_of(twin)).backward()
        watcher.record(), optimizer.step()
        assert b"probe" not in saved(model) + saved(twin)
        assert "probe" not in str(torch.export.export(model, (TOKENS,)).graph_module.graph.nodes)
    assert watcher.history()["act/head"].size.tolist() == [640]
    assert not torch.nn.modules.module._global_forward_hooks
    assert torch.autograd.backward is backward
    gone, model, optimizer = weakref.ref(model), None, None
    gc.collect()
    assert gone() is None


def test_a_restored_optimizer_numbers_the_steps():
    model = Net().bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        with probe.Probe(optimizer=optimizer) as watcher:
            for _ in range(3):
                loss_of(model).backward()
                watcher.record(), optimizer.step()
    run = watcher.history()
    assert (run.steps.tolist(), run.target) == ([3, 4, 5], "bfloat16")
    assert "grad/blocks.1.up.bias" in run.names


@pytest.mark.parametrize("fault", ["overflow", "underflow", "high scale"])
def test_findings_speak_pytorch(fault, caplog):
    caplog.set_level(logging.CRITICAL, "probe")
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watcher = probe.Probe(model, optimizer, activations=True)
    scale = 2.0**24 if fault == "high scale" else 1
    for step in range(40):
        if fault == "overflow" and step == 30:
            model.blocks[1].down.weight.data *= 1e6
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model) * (1e-6 if fault == "underflow" else 1)
        (loss * scale).backward()
        watcher.record(loss=loss, loss_scale=scale), optimizer.step()
    run = watcher.history()
    text = "\n".join(map(str, [*run.findings(), run.advise_scale()]))
    assert run.findings()
    foreign = ("Keras", "LossScaleOptimizer", "mixed_", "tape", "TensorFlow", "probe.", "jax")
    assert [word for word in foreign if word in text] == []
    if fault == "overflow":
        assert (run.findings()[0].step, run.findings()[0].cause.layer) == (30, "blocks.1.down")


def test_bad_input_and_what_needs_tensorflow():
    model = Net()
    watcher = probe.Probe(model)
    with pytest.raises(ValueError, match=r"given 1 gradients.* 9 trainable parameters"):
        watcher.record([torch.ones(1)])
    with pytest.raises(TypeError, match=r"grad/x is torch\.int64"):
        watcher.record({"x": TOKENS})
    with pytest.raises(ValueError, match="loss_scale must be a scalar"):
        watcher.record(loss_scale=torch.ones(2))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        probe.Probe(torch.ones(1))
    with pytest.raises(TypeError, match="no model"):
        probe.Probe().record(loss=torch.ones(()))
    for refused in (probe.plan, probe.explain):
        with pytest.raises(
            RuntimeError, match="works only with TensorFlow for now, not with torch"
        ):
            refused(model, TOKENS, TOKENS)
    watcher.record(
        torch.autograd.grad(loss_of(model), list(model.parameters())), loss=np.float32(2)
    )
    assert watcher.history()["grad/words.weight"].size.tolist() == [128]
