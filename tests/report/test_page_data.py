"""What the page holds, read without a browser."""

import base64
import json
import re
import zlib

import numpy as np
import pytest

import probe
from probe._cli.main import main
from tests.report.runs import write_broken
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
