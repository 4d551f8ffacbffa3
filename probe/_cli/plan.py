"""probe plan: whether a mixed policy is safe for a saved model, and which layers need float32."""

from __future__ import annotations

import argparse
import re
import sys
import textwrap
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import probe
from probe._cli.quiet import import_tensorflow
from probe._core.paths import local_path
from probe._core.text import listing

HELP = "say whether mixed precision is safe for a model, and which layers need float32"
_ROLES = (r"x|input|feature|image|data", r"y|target|label", r"(sample_?)?weight|w$")
_LONGEST_CAUSE = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .keras file")
    parser.add_argument(
        "batch", metavar="BATCH", help="an .npz file with x, and y if the model is compiled"
    )
    parser.add_argument(
        "--policy",
        choices=("mixed_float16", "mixed_bfloat16"),
        default="mixed_float16",
        help="(default: mixed_float16)",
    )
    parser.add_argument("--out", metavar="FILE", help="save the plan as JSON")


def main(args: argparse.Namespace) -> int:
    model_path, batch_path = _existing(args.model, "MODEL"), _existing(args.batch, "BATCH")
    out = args.out and local_path(args.out, "--out")
    # Checked first, so that a bad path does not waste a long search.
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise ValueError(f"--out must be a file in a folder that exists, not {out}")
    if out and out.exists() and any(map(out.samefile, (model_path, batch_path))):
        raise ValueError(f"--out would overwrite {out}, which is an input")
    arrays = _read_arrays(batch_path)
    model = _load_model(model_path)
    try:
        plan = probe.plan(
            model, *_as_batch(arrays, model, batch_path), policy=args.policy, progress=True
        )
    except (TypeError, RuntimeError) as error:
        raise ValueError(error) from error
    print(plan)
    if out:
        plan.save(out)
        print(f"probe: wrote {out}", file=sys.stderr)
    return int(not plan.verified)


def _existing(text: str, label: str) -> Path:
    path = local_path(text, label)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    return path


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        saved = np.load(path, allow_pickle=False)
        arrays = {"x": saved} if isinstance(saved, np.ndarray) else dict(saved)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise ValueError(f"{path} holds Python objects; save each array by name") from None
        raise ValueError(f"{path} is not a whole .npz file; write it with numpy.savez") from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"{path} holds no batch; write it with numpy.savez(path, x=x, y=y)")
    # TensorFlow reads only this machine's byte order.
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}


def _load_model(path: Path) -> Any:
    tf = import_tensorflow()
    try:
        return tf.keras.models.load_model(path)
    except Exception as error:  # Keras raises whatever its readers and the layers do.
        cause = textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=" [...]")
        raise ValueError(
            f"{path} cannot be loaded. {cause} (For layers of your own, call probe.plan from "
            "Python. For a tf_keras model, set TF_USE_LEGACY_KERAS=1.)"
        ) from error


def _as_batch(arrays: dict[str, np.ndarray], model: Any, path: Path) -> list[Any]:
    """x, y and sample_weight: by the model's names for them, by their usual ones, or as saved."""
    rest = dict(arrays)

    def take(ends: Any, names: list[str]) -> list[Any]:
        keys = list(ends) if isinstance(ends, dict) else names
        if not keys or not rest.keys() >= set(keys):
            return []
        found = {key: rest.pop(key) for key in keys}
        if isinstance(ends, dict):
            return [found]
        return [list(found.values())] if len(keys) > 1 else list(found.values())

    inputs = [tensor.name for tensor in getattr(model, "inputs", None) or ()]
    batch = take(getattr(model, "input", None), inputs)
    if not batch and len(inputs) > 1:
        raise ValueError(f"{path} needs an array named for each input: {listing(inputs, 8)}")
    outputs = list(getattr(model, "output_names", None) or ())
    targets = take(getattr(model, "output", None), outputs) if len(outputs) > 1 else []
    others = [rest[name] for name in sorted(rest, key=_role)]
    batch = batch or [others.pop(0) for _ in others[:1]]
    batch += targets + others
    if not 1 <= len(batch) <= 3:
        raise ValueError(
            f"{path} holds {listing(list(arrays), 8)}; a batch is x, and optionally y and "
            "sample_weight"
        )
    return batch


def _role(name: str) -> int:
    return next((i for i, role in enumerate(_ROLES) if re.match(role, name, re.IGNORECASE)), 1)
