"""The benchmark runs and reports. No time is judged here."""

import json

import pytest
import tensorflow as tf

import probe
from bench.profiled import own_seconds
from tests.processes import python


@pytest.mark.parametrize("jit", [False, True])
def test_the_profiler_shows_probes_ops_by_name(jit):
    x = tf.ones(1000)
    with probe.Probe() as watcher:
        watched = tf.function(lambda x: watcher.record([x * 2]), jit_compile=jit)
        unwatched = tf.function(lambda x: x * 2, jit_compile=jit)
        watched(x)
        assert own_seconds(lambda: watched(x)) > own_seconds(lambda: unwatched(x)) == 0


def test_a_peer_that_does_not_work_gets_words_instead_of_a_time(tmp_path):
    flags = "--quick --only kernel steps --modes jit --seconds 0.1 --out"
    printed = python("-m", "bench", *flags.split(), tmp_path).stdout
    rows = {row["name"]: row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert rows["check_numerics"]["note"] == "silently does nothing"
    assert rows["enable_check_numerics"]["note"].startswith("fails")
    assert rows["check_numerics"]["figure"] is None
    value, low, high = rows["probe"]["figure"]
    assert low <= value <= high
    assert all(name in printed for name in rows)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
