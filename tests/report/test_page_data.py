"""What the page holds, read without a browser."""

import base64
import json
import re
import zlib

import numpy as np
import pytest

import probe
from probe._cli.main import main
from tests.report.runs import drawn, write_broken, write_forward_overflow
from tests.synthetic import record_of, write_run


def written(logdir, tmp_path):
    path = tmp_path / "page.html"
    assert main(["report", str(logdir), "--html", str(path)]) == 0
    blocks = re.findall(
        r'<script id="\w+" type="application/json">(.*?)</script>', path.read_text()
    )
    return path.stat().st_size, json.loads(blocks[0]) | json.loads(blocks[1])


def unpacked(packed):
    planes = np.frombuffer(zlib.decompress(base64.b64decode(packed["bytes"])), np.uint8)
    table = planes.reshape(len(packed["fields"]), 8, -1).transpose(0, 2, 1).copy().view("<f8")
    return dict(zip(packed["fields"], table[..., 0], strict=True))


def assert_columns_are_exact(run, data):
    starts = np.searchsorted(run.steps, unpacked(data["columns"])["first"])
    for tensor, packed in list(zip(data["tensors"], data["histories"], strict=True))[:6]:
        figures, history = unpacked(packed["figures"]), run[tensor["name"]]
        assert (figures["max_abs"] == np.maximum.reduceat(history.max_abs, starts)).all()
        for field in ("size", "nans", "infs", "subnormal"):
            assert (figures[field] == np.add.reduceat(getattr(history, field), starts)).all()


def steps_kept_alone(data):
    columns = unpacked(data["columns"])
    return set(columns["first"][columns["first"] == columns["last"]])


def test_thinning_keeps_a_one_step_overflow_and_the_extremes(long_run, tmp_path):
    run, (_, data) = probe.load(long_run), written(long_run, tmp_path)
    assert_columns_are_exact(run, data)
    assert set(range(66_650, 66_680)) < steps_kept_alone(data)
    curves = unpacked(data["curves"])
    assert len(curves["step"]) < 10_000
    assert (curves["loss"] == run.loss[curves["step"].astype(int)]).all()
    assert (curves["loss"].min(), curves["loss"].max()) == (run.loss.min(), run.loss.max())
    assert curves["step"][curves["skipped"] > 0].tolist() == [66_666]


@pytest.mark.parametrize("broken_at", [0, 2499, 4990])
def test_a_finding_at_either_end_of_a_thinned_run(tmp_path, broken_at):
    run = write_broken(tmp_path, steps=5000, broken_at=broken_at)
    _, data = written(tmp_path, tmp_path)
    assert_columns_are_exact(run, data)
    assert set(range(max(broken_at - 50, 0), min(broken_at + 51, 5000))) <= steps_kept_alone(data)


@pytest.mark.parametrize(
    ("spoilt", "options"),
    [
        ([40], {}),
        ([98, 99], {}),
        ([30, 60], {"has_loss": False}),
        (range(70, 100), {"has_loss": False}),
        (range(12, 100, 4), {"routine": [3]}),
        (range(50, 100), {"is_harmless": True}),
    ],
)
def test_no_scale_cures_a_forward_overflow_of_any_kind(tmp_path, spoilt, options):
    advice = write_forward_overflow(tmp_path, spoilt, **options).advise_scale()
    assert re.match(rf"No loss scale .* step {spoilt[0]}\b", advice.obstacle)
    assert "Predicted safe" not in str(advice)
    assert written(tmp_path, tmp_path)[1]["isBeyondScaling"]


def test_a_mask_and_a_routine_skip_are_no_forward_overflow(tmp_path):
    run = write_forward_overflow(tmp_path, range(100), routine=[3], is_harmless=True)
    assert not run.advise_scale().obstacle
    assert run.advise_scale().highest == 512
    run = write_forward_overflow(tmp_path, range(100), routine=range(100), is_harmless=True)
    assert not run.advise_scale().obstacle


def test_skips_that_a_finding_complains_of_are_not_routine(tmp_path):
    tensors = {"grad/w": drawn(1, 200, 0, [0, *range(10, 200, 5)])}
    run = write_run(tmp_path, tensors, steps=200, loss=1, scale=1024, skips=True)
    assert [(finding.kind, finding.step) for finding in run.findings()] == [("skipped-steps", 10)]
    _, data = written(tmp_path, tmp_path)
    assert np.flatnonzero(unpacked(data["curves"])["routine"]).tolist() == [0]
    assert data["tensors"][0]["harmStep"] == 10


def test_the_page_stays_small_when_nothing_compresses(tmp_path):
    rng = np.random.default_rng(0)
    spread = [
        np.repeat(2.0 ** np.arange(-64, 64), (2 ** rng.uniform(-1, 9, 128)).astype(int))
        for _ in range(400)
    ]
    records = np.array([record_of(values) for values in spread])
    tensors = {f"grad/{n}/kernel": (records, rng.integers(400, size=400)) for n in range(200)}
    saved = probe.Finding("error", "overflow", "variable 7/kernel", "Saved.", "", 333)
    run = write_run(tmp_path, tensors, steps=400, compute="float32", findings=[saved])
    size, data = written(tmp_path, tmp_path)
    assert size < 8e6
    assert data["tensors"][0]["name"] == "grad/7/kernel"
    assert set(range(323, 344)) < steps_kept_alone(data)
    assert_columns_are_exact(run, data)
