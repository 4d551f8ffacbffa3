"""The ways of watching a training step, each training on a thread of its own.

tf.debugging's switches belong to a thread, and `fit` owns its loop, so taking turns between threads
is the one way to interleave them all. Only one thread runs at a time.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import tensorflow as tf

import probe
from bench.models import Workload
from probe._core.formats import limits
from probe._overhead.upkeep import Upkeep
from probe._scan.tensors import dense_values
from probe._tf.routes import plain

BASE, CONTROL = "nothing", "nothing again"
PROBE, ACTIVATIONS = "probe", "probe with activations"
WEIGHTS, CAUGHT = "probe with weights", "probe, keeping the steps"
OURS = [PROBE, ACTIVATIONS, WEIGHTS, CAUGHT]
SUM = "reduce_sum of each gradient"
CHECK, HEALTH = "check_numerics", "FULL_HEALTH on each gradient"
ENABLED_CHECK, DUMP = "enable_check_numerics", "enable_dump_debug_info"
HISTOGRAM, PLAIN = "tf.summary.histogram", "plain ops"
PEERS = [SUM, CHECK, HEALTH, ENABLED_CHECK, DUMP, HISTOGRAM, PLAIN]
MODES = ["graph", "jit", "fit"]
_FULL_HEALTH = 4  # in TensorFlow's TensorDebugMode

Look = Callable[[list[tf.Tensor]], object]


class _StopError(Exception):
    pass


class Trainer:
    """Calling it runs one step, and gives the time taken."""

    def __init__(self, name: str, mode: str, workload: Workload, folder: Path) -> None:
        self.upkeep: Upkeep | None = None
        self._name, self._mode, self._workload, self._folder = name, mode, workload, folder
        self._turns: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[float | Exception] = queue.SimpleQueue()
        self._started: float | None = None
        self._pipeline = None
        self._thread = threading.Thread(target=self._main, daemon=True)
        self._thread.start()

    def __call__(self) -> float:
        self._turns.put(True)
        if isinstance(result := self._results.get(), Exception):
            raise result
        return self.upkeep.after_step(result) if self.upkeep else result

    def warm_up(self) -> None:
        for _ in range(3):
            self()
        self.upkeep = self._pipeline and Upkeep(self._pipeline())

    def close(self) -> None:
        self._turns.put(False)
        self._thread.join()

    def _between_steps(self) -> None:
        if self._started is not None:
            if tf.config.list_logical_devices("GPU"):
                tf.test.experimental.sync_devices()
            self._results.put(time.perf_counter() - self._started)
        if not self._turns.get():
            raise _StopError
        self._started = time.perf_counter()

    def _main(self) -> None:
        try:
            with self._looking() as look:
                (self._fit if self._mode == "fit" else self._loop)(look)
        except _StopError:
            pass
        except Exception as error:
            self._results.put(error)

    @contextlib.contextmanager
    def _looking(self) -> Iterator[Look | None]:
        name, folder = self._name, str(self._folder)
        with contextlib.ExitStack() as stack:
            if name == ENABLED_CHECK:
                tf.debugging.enable_check_numerics()
                stack.callback(tf.debugging.disable_check_numerics)
            elif name == DUMP:
                tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH", -1)
                stack.callback(tf.debugging.experimental.disable_dump_debug_info)
            elif name == HISTOGRAM:
                stack.enter_context(tf.summary.create_file_writer(folder).as_default(step=0))
            yield _LOOKS.get(name)

    def _probe_options(self) -> dict[str, object]:
        more = {"activations": self._name == ACTIVATIONS, "weights": self._name == WEIGHTS}
        return {"logdir": self._folder, **more}

    def _loop(self, look: Look | None) -> None:
        model, x, y = self._workload
        x, y, optimizer = tf.constant(x), tf.constant(y), model.optimizer
        with contextlib.ExitStack() as stack:
            watcher = None
            if self._name in OURS:
                watcher = stack.enter_context(probe.Probe(model, **self._probe_options()))
                self._pipeline = lambda: watcher._session.pipeline

            @tf.function(jit_compile=self._mode == "jit", autograph=False)
            def step(x: tf.Tensor, y: tf.Tensor) -> object:
                with tf.GradientTape() as tape:
                    loss = model.loss(y, model(x, training=True))
                gradients = tape.gradient(loss, model.trainable_variables)
                seen = watcher.record(gradients, loss=loss) if watcher else _see(look, gradients)
                optimizer.apply(gradients, model.trainable_variables)
                return loss, seen

            call = watcher.watch(step) if self._name == CAUGHT else step
            while True:
                self._between_steps()
                call(x, y)

    def _fit(self, look: Look | None) -> None:
        model, x, y = self._workload
        if look:
            apply, kept = model.optimizer.apply, tf.Variable(0, dtype=tf.float64)

            def look_then_apply(gradients: list[tf.Tensor], variables: list[tf.Variable]) -> None:
                if (seen := _see(look, gradients)) is not None:
                    kept.assign(tf.reduce_sum(tf.cast(seen, tf.float64)))  # or it would be pruned
                apply(gradients, variables)

            model.optimizer.apply = look_then_apply
        pause = keras.callbacks.Callback()
        pause.on_train_batch_begin = lambda batch, logs=None: self._between_steps()
        callbacks = [pause]
        if self._name in OURS:
            callbacks.append(probe.Callback(**self._probe_options(), explain=self._name == CAUGHT))
            self._pipeline = lambda: callbacks[1]._fit.session.pipeline
        batches = tf.data.Dataset.from_tensors((x, y)).repeat()
        try:
            model.fit(batches, steps_per_epoch=10**9, shuffle=False, verbose=0, callbacks=callbacks)
        finally:
            callbacks[-1].on_train_end()


def _see(look: Look | None, gradients: list[tf.Tensor]) -> object:
    return look([dense_values(gradient, "") for gradient in gradients]) if look else None


def _check(tensors: list[tf.Tensor]) -> None:
    for tensor in tensors:
        tf.debugging.check_numerics(tensor, "gradient")


def full_health(tensor: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.DebugNumericSummaryV2(
        input=tensor, tensor_debug_mode=_FULL_HEALTH, output_dtype=tf.float64
    )


def _histograms(tensors: list[tf.Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        tf.summary.histogram(f"gradient{index}", tensor)


_LOOKS: dict[str, Look] = {
    SUM: lambda tensors: tf.stack([tf.reduce_sum(tensor) for tensor in tensors]),
    CHECK: _check,
    HEALTH: lambda tensors: tf.stack([full_health(tensor) for tensor in tensors]),
    HISTOGRAM: _histograms,
    PLAIN: lambda tensors: plain.scan(tensors, limits("float16")),
}
