"""A TensorBoard event file, written without TensorFlow."""

from __future__ import annotations

import os
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from probe._core.record import EXPONENTS


class EventFile:
    def __init__(self, folder: Path) -> None:
        try:
            # Not EventFileWriter, which imports TensorFlow and starts a thread.
            from tensorboard.compat.proto import event_pb2, types_pb2
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            raise ImportError(
                "writing events needs TensorBoard: pip install tensorboard"
            ) from error
        self._event, self._string = event_pb2.Event, types_pb2.DT_STRING
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.probe.{os.getpid()}.{time.monotonic_ns()}"
        self._records = RecordWriter((folder / name).open("xb"))
        self._write(self._event(file_version="brain.Event:2"))
        self.flush()

    def write(
        self, step: int, scalars: Mapping[str, float], histograms: Mapping[str, np.ndarray]
    ) -> None:
        """Each histogram is over the exponents, with a bucket from each one to the next."""
        event = self._event(step=step)
        for tag, value in scalars.items():
            with np.errstate(over="ignore"):
                event.summary.value.add(tag=_valid(tag), simple_value=float(np.float32(value)))
        for tag, counts in histograms.items():
            if len(used := np.flatnonzero(counts)):
                span = slice(used[0], used[-1] + 1)
                exponents, counts = EXPONENTS[span].astype(float), counts[span].astype(float)
                fields = {
                    "min": exponents[0],
                    "max": exponents[-1] + 1,
                    "num": counts.sum(),
                    "sum": counts @ exponents,
                    "sum_squares": counts @ exponents**2,
                    "bucket_limit": (exponents + 1).tolist(),
                    "bucket": counts.tolist(),
                }
                event.summary.value.add(tag=_valid(tag), histo=fields)
        self._write(event)

    def write_text(self, step: int, tag: str, text: str) -> None:
        event = self._event(step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = self._string
        # Indented, Markdown shows it as it is.
        value.tensor.string_val.append(textwrap.indent(text, "    ").encode())
        self._write(event)

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()


def _valid(tag: str) -> str:
    return tag.encode(errors="backslashreplace").decode()
