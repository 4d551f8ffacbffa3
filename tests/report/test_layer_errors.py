"""Ranking layers by their error in a scaled format."""

import json

import numpy as np
import pytest

from probe._cli.main import main
from tests.synthetic import write_run

RNG = np.random.default_rng(0)
LAYERS = ["a", "b", "c", "<d>", "e"]


def run_of(folder, target="mxfp4", **changed):
    tensors = {}
    for layer in LAYERS:
        for name in ("act/%s", "act_grad/%s", "grad/%s/kernel", "weight/%s/kernel"):
            tensors[name % layer] = RNG.normal(size=(32, 64))
        tensors[f"weight/{layer}/gain"] = np.full(32, 7.9)  # far off, but nobody quantises it
    tensors |= changed
    sources = {name: lambda step, x=x: x for name, x in tensors.items()}
    return write_run(folder, sources, steps=3, target=target, compute="float32")


def report(capsys, *arguments):
    assert not main(["report", *map(str, arguments)])
    return capsys.readouterr().out


def test_layers_that_are_alike_get_no_finding(tmp_path):
    run = run_of(tmp_path)
    assert not run.findings() and "for mxfp4" in str(run.findings())
    assert "Layers by their error in mxfp4" in str(run)


def test_an_error_that_stands_out_comes_first_and_is_named(tmp_path, capsys):
    run = run_of(tmp_path, **{"act/<d>": np.full((32, 64), 7.9)})
    (finding,) = run.findings()
    assert (finding.kind, finding.where) == ("keep-wider", "layer <d>")
    assert "1 layer of 5" in finding.message and "<d> (24.1% in its activations)" in finding.message

    first, *rest = json.loads(report(capsys, tmp_path, "--json"))["layers"]
    assert (first["name"], first["keep_wider"], len(rest)) == ("<d>", True, 4)
    assert first["activations"] == pytest.approx(1.9 / 7.9, rel=1e-4)
    assert all(0.1 < row["weights"] < 0.13 and not row["keep_wider"] for row in rest)

    text = report(capsys, tmp_path, "--html", tmp_path / "page.html")
    assert text.partition("cost\n")[2].startswith("<d> *")
    assert "<tr class=wider><td>&lt;d&gt; *</td>" in (tmp_path / "page.html").read_text("utf-8")


def test_an_ordinary_error_is_named_where_the_loss_is_sensitive_to_it(tmp_path):
    steep = {"grad/b/kernel": 10 * RNG.normal(size=(32, 64))}
    (finding,) = run_of(tmp_path / "4", **steep).findings()
    assert finding.where == "layer b" and "comes from b." in finding.message
    assert not run_of(tmp_path / "8", "mxfp8_e4m3", **steep).findings()


def test_a_plain_run_has_no_errors(tmp_path):
    run = run_of(tmp_path, "bfloat16")
    assert np.isnan(run["act/a"].error).all() and "Layers by" not in str(run)
