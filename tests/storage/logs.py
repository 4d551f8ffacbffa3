"""A log whose every value can be told from its step, written without TensorFlow."""

import numpy as np

from probe._core.warn import WarnOnce
from probe._run import Run
from probe._storage import chunks
from probe._storage.folder import RunFolder
from probe._storage.writer import StreamWriter
from tests.synthetic import record_of

NAMES = ["grad/a", "grad/b"]


class Log:
    """Step i holds the value i + 1."""

    def __init__(self, place, **about):
        folder = place if place is None or isinstance(place, RunFolder) else RunFolder(place)
        series = [(name, "float32") for name in NAMES]
        self.writer = StreamWriter(folder, {"target": "bfloat16", **about}, series, WarnOnce())
        self.steps = 0

    def train(self, count):
        """A chunk for each step."""
        for _ in range(count):
            table = np.array([(self.steps, 1.0, 1.0, chunks.HAS_LOSS)], chunks.STEP)
            self.steps += 1
            rows = np.array([record_of([self.steps], "bfloat16")] * 2)
            self.writer.add_steps(table, rows, np.arange(2), [0], [2])
            self.writer.flush()
        return self

    def close(self):
        self.writer.close()
        return self

    def history(self):
        return Run([self.writer.everything()])


def file_in(logdir):
    return max(logdir.glob("*/*.probe"))


def assert_never_misread(run):
    assert (run.names, run.target) == (NAMES, "bfloat16")
    for name in NAMES:
        history = run[name]
        assert (history.max_abs == run.steps + 1)[history.present].all()


def kinds(run):
    return [finding.kind for finding in run.findings()]
