"""A damaged log gives all that is left of it, and says that it is damaged."""

import time

import numpy as np
import pytest

import probe
from probe._storage import reader
from tests.storage.logs import NAMES, Log, assert_never_misread, file_in, kinds

pytestmark = pytest.mark.filterwarnings("ignore:probe")


@pytest.fixture(autouse=True)
def no_wait_for_a_torn_chunk(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def flipped(data, at, bit):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def test_a_file_cut_anywhere_keeps_its_whole_chunks_and_is_never_called_whole(tmp_path):
    Log(tmp_path).train(3).close()
    path, counts = file_in(tmp_path), []
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        run = probe.load(tmp_path)
        counts.append(len(run.steps))
        assert run._data.is_unfinished
        if len(run.steps):
            assert_never_misread(run)
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.parametrize("is_closed", [True, False])
def test_one_flipped_bit_costs_at_most_one_chunk(tmp_path, monkeypatch, is_closed):
    log = Log(tmp_path, label="adam").train(3)
    log.writer.add_findings([vars(probe.Finding("note", "saved", "", "", ""))])
    log.writer.flush()
    if is_closed:
        log.close()
        monkeypatch.setattr(reader, "_CHECKED_TAIL_BYTES", 0)  # as far into a long log
    path, rng = file_in(tmp_path), np.random.default_rng(0)
    whole = path.read_bytes()
    in_signature = [(at, bit) for at in range(12) for bit in range(8)]
    for at, bit in in_signature + [(at, rng.integers(8)) for at in range(12, len(whole))]:
        path.write_bytes(flipped(whole, at, bit))
        run = probe.load(tmp_path)
        assert_never_misread(run)
        kept = [run[name].present.sum() for name in NAMES]
        assert min(kept) >= 2
        assert len(run.steps) + run.dropped == 3
        assert run.damage or (is_closed and kept == [3, 3])
        assert (run.label, len(run._data.saved_findings())) == ("adam", 1)


def test_a_lost_first_page_of_an_unfinished_log_costs_no_name(tmp_path):
    Log(tmp_path).train(100)
    path = file_in(tmp_path)
    path.write_bytes(bytes(4096) + path.read_bytes()[4096:])
    run = probe.load(tmp_path)
    assert_never_misread(run)
    assert 0 < run.dropped == 100 - len(run.steps) < 30
    assert kinds(run) == ["damaged-log", "unfinished-run"]


def test_a_spoilt_replica_does_not_cost_the_others(tmp_path):
    Log(tmp_path, replicas=2).train(2).close()
    file_in(tmp_path).with_name("replica-1.probe").write_text("something else entirely")
    run = probe.load(tmp_path)
    assert_never_misread(run)
    assert kinds(run) == ["damaged-log", "missing-replica"]
