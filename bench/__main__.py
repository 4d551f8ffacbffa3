"""Times probe beside tf.debugging, on whatever device TensorFlow has: python -m bench"""

import argparse
import itertools
import logging
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from bench import kernel, results, scaled
from bench.results import Row
from probe._cli.quiet import import_tensorflow
from probe._core.native import load_module

SECTIONS = ["kernel", "scaled", "record", "steps", "keeping", "scaling", "tracing", "long-run"]


def _machine() -> dict[str, str]:
    tf = import_tensorflow()
    gpus = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "cpu": f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores",
        "instruction set": load_module("_core").active_instruction_set(),
        "gpu": ", ".join(gpu.get("device_name", "unknown") for gpu in gpus) or "none",
        "tensorflow": tf.__version__,
    }


def _tables(args: argparse.Namespace) -> Iterator[Iterator[Row]]:
    from bench import contenders, long_run, record, steps, tracing

    quick, chosen = args.quick, args.only
    seconds = args.seconds or (1 if quick else 10)
    if "kernel" in chosen:
        yield kernel.against_a_read(seconds)
    if "scaled" in chosen and not (quick and chosen == SECTIONS):
        yield itertools.chain(scaled.against_a_read(seconds), scaled.against_torchao(seconds))
    if "record" in chosen:
        yield record.against_peers(seconds)
    models = args.models or (["mlp"] if quick else steps.models.MODELS)
    everyone = [contenders.PROBE, contenders.ACTIVATIONS, contenders.WEIGHTS, *contenders.PEERS]
    for setting in itertools.starmap(
        steps.Setting, itertools.product(models, args.modes, args.optimizers)
    ):
        step_seconds = args.seconds or (3 if quick else 60)
        if "steps" in chosen:
            yield steps.added_time(setting, step_seconds, args.contenders or everyone)
        if "keeping" in chosen:
            yield steps.keeping_steps(setting, step_seconds)
    if "scaling" in chosen:
        yield itertools.chain(
            kernel.scaling_with_values(seconds, 10**8 if quick else 10**9),
            record.scaling_with_tensors(seconds, 1000 if quick else 10_000),
        )
    if "tracing" in chosen and not (quick and chosen == SECTIONS):
        yield tracing.first_calls(1 if quick else 3)
    if "long-run" in chosen:
        yield long_run.long_run(2000 if quick else 100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = ["graph", "jit", "fit"]
    parser.add_argument("--quick", action="store_true", help="few rounds, one model, no tracing")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--models", nargs="+", choices=["mlp", "cnn", "transformer", "lstm"])
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--optimizers", nargs="+", choices=["adam", "sgd"], default=["adam"])
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="as the table names them")
    parser.add_argument("--seconds", type=float, help="of timing for each model and mode")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for JSON and chart")
    args = parser.parse_args()

    machine, rows = _machine(), []
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # each contender is traced afresh
    print("; ".join(f"{key}: {value}" for key, value in machine.items()))
    for measure in _tables(args):
        found = list(measure)
        print(f"\n{results.as_table(found)}", flush=True)
        rows += found
        results.save(rows, machine, args.out)
    print(f"\nSaved in {args.out}")


if __name__ == "__main__":
    main()
