"""Logs with sound checksums and any contents: a report, or one line and status 2."""

import copy
import math
import random

import numpy as np
import pytest

from probe._cli.main import main
from probe._storage import chunks

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**70,
    1.5,
    math.nan,
    "",
    "x",
    "\ud800\n",
    [],
    [1],
    {},
]
ODD_VALUES += ["float64", "int8", "float8_e5m2", "act/h", [[[]]], {"harm": "growth", "latest": "x"}]
ODD_FLOATS = [0.0, -1.0, 5e-324, 1e-300, 1e300, -1e308, 1.7e308, math.inf, -math.inf, math.nan]
ODD_NUMBERS = [0, 1, 2, 100, 127, 128, 0x7C00, 0x7F800000, 2**31 - 1, 2**47, 2**62, 2**63 - 1]
NOTES = {
    "version": 2,
    "about": {
        "target": "float16",
        "label": "a",
        "compute_dtype": "float16",
        "replica": 0,
        "replicas": 1,
    },
    "series": [[0, "grad/w", "float32"], [1, "act/h", "float16"], [2, "act_grad/h", "float32"]],
    "findings": [
        {
            "severity": "error",
            "kind": "overflow",
            "where": "",
            "message": "m",
            "fix": "f",
            "step": 1,
        }
        | {"symptom": {"harm": "non-finite", "text": "m", "earliest": 0, "latest": None}}
        | {"cause": {"op": "Exp"}, "remedy": {"ops": ["Exp"]}, "verified": False}
    ],
    "steps_before": 0,
    "dropped_so_far": 0,
    "dropped": 0,
    "end": True,
}
STEPS = 20


def record(step, one):
    """Five values of 1 and 2, and a zero, as docs/run-format.md lays them out."""
    return [min(step, 1), 64, 2, 3, 2, 1, 0, 0, 0, 0, 0, one, one + 1, 0x40260000, 0, 0]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def places(value):
    """Every container in `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated_log(rng, edits):
    notes, ones = copy.deepcopy(NOTES), (0x3F800000, 0x3C00, 0x3F800000)
    records = [[record(step, one) for step in range(STEPS)] for one in ones]
    table = np.array([(step, 1.0, 8.0, chunks.HAS_LOSS) for step in range(STEPS)], chunks.STEP)
    for _ in range(edits):
        start, part = rng.randrange(STEPS), rng.randrange(6)
        span = slice(start, rng.choice([start + 1, STEPS]))
        if part == 0 and notes:
            container, key = rng.choice(list(places(notes)))
            container[key] = copy.deepcopy(rng.choice(ODD_VALUES))
            if rng.random() < 0.2:
                del container[key]
        elif part == 1:
            table[rng.choice(["loss", "loss_scale"])][span] = rng.choice(ODD_FLOATS)
        elif part == 2:
            table["flags"][span] = rng.randrange(256)
        elif part == 3:
            table["step"][span] += rng.choice([-1, 1, 10**6, 2**61, -(2**62)])
        else:
            field, number = rng.randrange(len(records[0][0])), rng.choice(ODD_NUMBERS)
            for fields in rng.choice(records)[span]:
                fields[field] = number
    segments = [b"".join(varint(n) for fields in series for n in fields) for series in records]
    return chunks.head("0" * 16, 0) + chunks.encode(notes, table, segments)


def outcome(folder, capsys, log, *command):
    (folder / "replica-0.probe").write_bytes(log)
    status = main([str(part) for part in command])
    out, err = capsys.readouterr()
    if status == 2:
        assert (out, err.count("\n")) == ("", 1)
        assert "replica-0.probe" in err, err
    else:
        assert status == 0 and out
    return status


@pytest.mark.filterwarnings("error")
def test_any_contents_give_a_report_or_one_line(tmp_path, capsys, seeds=range(300)):
    commands = [
        ["report", tmp_path],
        ["report", tmp_path, "--json"],
        ["compare", tmp_path, tmp_path],
    ]
    assert outcome(tmp_path, capsys, mutated_log(None, 0), *commands[0]) == 0
    statuses = []
    for seed in seeds:
        rng = random.Random(seed)
        log = mutated_log(rng, rng.randint(1, 3))
        statuses.append(outcome(tmp_path, capsys, log, *rng.choice(commands)))
    assert min(statuses.count(0), statuses.count(2)) > len(seeds) / 5


@pytest.mark.parametrize("text", ["[]", "{", "\udcff", "[" * 100_000])
def test_notes_that_are_no_object_are_refused(tmp_path, capsys, monkeypatch, text):
    class Raw(str):
        def encode(self):
            return str.encode(self, errors="surrogateescape")

    log = chunks.head("0" * 16, 0) + chunks._encode(Raw(text), b"", [])
    assert outcome(tmp_path, capsys, log, "report", tmp_path) == 2
