"""`record` alone in a tf.function, against other ways of looking at the same tensors."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

import probe
from bench import shapes
from bench.contenders import full_health
from bench.kernel import gradient_like
from bench.results import Row
from probe._core.timing import estimate, interleave
from probe._overhead.measure import timed_on_device
from probe._overhead.upkeep import Upkeep

_PEERS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "reduce_sum": tf.reduce_sum,
    "check_numerics": lambda x: tf.debugging.check_numerics(x, "gradient"),
    "FULL_HEALTH": full_health,
}


def _variables(sizes: Sequence[shapes.Shape], dtype: str) -> list[tf.Variable]:
    """Variables, because constants would be folded, and passing arguments costs Python time."""
    counts = [math.prod(shape) for shape in sizes]
    parts = np.split(gradient_like(sum(counts), np.dtype(dtype)), np.cumsum(counts)[:-1])
    return [tf.Variable(part.reshape(shape)) for part, shape in zip(parts, sizes, strict=True)]


def _compiled(action: Callable[[], object]) -> Callable[[], float]:
    run = timed_on_device(tf.function(action, autograph=False))
    for _ in range(3):
        run()
    return run


def _peer(name: str, tensors: list[tf.Variable]) -> Callable[[], float]:
    def on_each() -> tf.Tensor | None:
        results = [_PEERS[name](tensor) for tensor in tensors]
        # check_numerics is stateful, so it runs though its result is unused.
        return None if name == "check_numerics" else tf.stack(results)

    return _compiled(on_each)


def recording(watcher: probe.Probe, tensors: list[tf.Variable]) -> Callable[[], None]:
    """A closure: tf.function would inspect default or bound arguments at every call."""
    return lambda: watcher.record(tensors)


def _race(
    recorded: dict[str, list[tf.Variable]], peers: dict[str, Callable[[], float]], seconds: float
) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as logdir, contextlib.ExitStack() as probes:
        contenders, upkeeps = dict(peers), {}
        for name, tensors in recorded.items():
            watcher = probes.enter_context(probe.Probe(logdir=logdir))
            run = _compiled(recording(watcher, tensors))
            upkeep = upkeeps[name] = Upkeep(watcher._session.pipeline)
            contenders[name] = lambda r=run, u=upkeep: u.after_step(r())
        times = interleave(contenders, seconds=seconds, min_rounds=5)
        for name, upkeep in upkeeps.items():
            times[f"{name} call"] = times[name]
            times[name] = times[name] + upkeep.seconds_per_step()
    return times


def _milliseconds(times: dict[str, np.ndarray], *names: str) -> str:
    return ", ".join(f"{name} {np.median(times[name]) * 1e3:.3g} ms" for name in names)


def against_peers(seconds: float) -> Iterator[Row]:
    for dtype in ("float32", "float16"):
        tensors = _variables(shapes.resnet50(), dtype)
        times = _race({"record": tensors}, {n: _peer(n, tensors) for n in _PEERS}, seconds)
        ratio = estimate(times["record"] / times["reduce_sum"])
        note = _milliseconds(times, "record", "reduce_sum")
        yield Row(
            "record", f"ResNet-50 {dtype}, record / reduce_sum", ratio, "x", note, at_most=1.1
        )
        ratio = estimate(times["record call"] / times["reduce_sum"])
        yield Row("record", "the same, without draining and writing", ratio)
        for name in ("check_numerics", "FULL_HEALTH"):
            ratio, note = estimate(times[name] / times["record"]), _milliseconds(times, name)
            yield Row("record", f"ResNet-50 {dtype}, {name} / record", ratio, "x", note, at_least=6)

    tensors = _variables([(256,)] * 200, "float32")
    peer = "check_numerics"
    peers = {peer: _peer(peer, tensors), "floor": _compiled(lambda: _only_read(tensors))}
    times = _race({"record": tensors}, peers, seconds)
    ratio, note = estimate(times[peer] / times["record"]), _milliseconds(times, "record", peer)
    yield Row("record", f"200 x 256 values, {peer} / record", ratio, "x", note, at_least=2)
    ratio = estimate(times[peer] / times["record call"])
    yield Row("record", "the same, without draining and writing", ratio)
    ratio = estimate(times[peer] / times["floor"])
    yield Row("record", "the same, for a function that only fetches them", ratio)


def _only_read(tensors: list[tf.Variable]) -> None:
    with tf.control_dependencies([variable.value() for variable in tensors]):
        tf.timestamp()  # stateful, so that the reads are not pruned


def scaling_with_tensors(seconds: float, most: int) -> Iterator[Row]:
    tensors = _variables([(256,)] * most, "float32")
    counts = [count for count in (10, 100, 1000, 10_000) if count <= most]
    times = _race({str(count): tensors[:count] for count in counts}, {}, seconds)
    for count in counts:
        cost = estimate(times[str(count)] / count * 1e6)
        yield Row("scaling", f"{count:,} tensors of 256 values", cost, "us/tensor")
