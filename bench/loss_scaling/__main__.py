"""Trains and times under each loss scaler: python -m bench.loss_scaling"""

import argparse
import logging

import numpy as np

from bench import results
from probe._cli.quiet import import_tensorflow
from probe._core.text import table

_HEADER = ["task", "loss: float32", "Keras", "probe", "skipped: Keras", "probe"]
_HEADER += ["until right: Keras", "probe", "targets missed"]


def _row(name: str, seeds: int) -> list[str]:
    """Losses are means over the seeds, and counts are the worst of them."""
    from bench.loss_scaling import tasks, training

    task = (tasks.HEALTHY | tasks.HARD)[name]
    outcomes = np.array(
        [
            [training.train(task, scaler, seed) for seed in range(seeds)]
            for scaler in training.SCALERS
        ]
    )
    losses, (skipped, waits) = outcomes[:, :, 0].mean(axis=1), outcomes[1:, :, 1:].max(axis=1).T
    clean_steps = tasks.STEPS - len(task.spoilt)
    targets = {
        "loss": losses[2] <= max(1.1 * losses[0], 1.05 * losses[1]),
        "skips": skipped[1] <= (0 if name in tasks.HEALTHY else clean_steps / 100),
        "right": waits[1] <= (2 if task.spoilt else 4),
    }
    counts = [f"{count:.0f}".replace("inf", "never") for count in (*skipped, *waits)]
    missed = ", ".join(target for target, is_met in targets.items() if not is_met)
    return [name, *(f"{loss:.3g}" for loss in losses), *counts, missed]


def main() -> None:
    import_tensorflow()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # each run is traced afresh
    from bench.loss_scaling import speed, tasks

    names = [*tasks.HEALTHY, *tasks.HARD]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["training", "speed"])
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=speed.models.MODELS, default=["mlp"])
    parser.add_argument("--seconds", type=float, default=40, help="for each model and mode")
    args = parser.parse_args()

    if args.only != "speed":
        print(table([_HEADER, *(_row(name, args.seeds) for name in args.tasks)], "<>>>>>>><"))
    for model in args.models if args.only != "training" else ():
        for mode in ("graph", "jit"):
            rows = list(speed.step_time(model, mode, args.seconds))
            print(f"\n{results.as_table(rows)}", flush=True)


if __name__ == "__main__":
    main()
