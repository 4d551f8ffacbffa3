"""probe's own time in a step, from the TensorFlow profiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from probe._tf.private.graphs import NAME_SCOPE


def own_seconds(step: Callable[[], object]) -> float:
    """The durations of probe's ops in one call, added up though they may overlap with others."""
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3, python_tracer_level=0)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder, options):
            step()
        (trace,) = Path(folder).rglob("*.xplane.pb")
        planes = xplane_pb2.XSpace.FromString(trace.read_bytes()).planes
    picoseconds = 0
    for plane in planes:
        names = {key: entry.name for key, entry in plane.event_metadata.items()}
        ours = {
            key
            for key in names
            if NAME_SCOPE in names[key] or names[key].startswith("probe_record")
        }
        events = (event for line in plane.lines for event in line.events)
        picoseconds += sum(event.duration_ps for event in events if event.metadata_id in ours)
    return picoseconds / 1e12
