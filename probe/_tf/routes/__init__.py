"""The three routes into the kernel, and the choice between them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from probe._core import formats, record
from probe._core.native import REBUILD
from probe._core.warn import WarnOnce
from probe._scan.device import cuda_status
from probe._scan.host import scan_on_host
from probe._tf.private import graphs
from probe._tf.routes import op, plain, xla

Scan = Callable[[Sequence[tf.Tensor], tuple[int, ...], tf.Tensor], tf.Tensor]
"""Takes tensors, limits and an int64 `enabled`. Gives their records, unspecified if not enabled."""

ROUTES: dict[str, Scan] = {"op": op.scan, "xla": xla.scan, "plain": plain.scan}
TITLES = {"op": "custom op", "xla": "XLA custom call", "plain": "plain TensorFlow ops"}

_faults: dict[tuple[str, str], str | None] = {}
_warn = WarnOnce()


def requested() -> str:
    """The first route to try."""
    name = os.environ.get("PROBE_ROUTE") or "op"
    if name not in ROUTES:
        raise ValueError(f"PROBE_ROUTE is {name!r}; choose from {', '.join(ROUTES)}")
    return name


def choose(device: str, *, jit: bool) -> tuple[str, list[str]]:
    """The first route that works, and what is wrong with those before it."""
    names = list(ROUTES)
    faults: list[str] = []
    for name in names[names.index(requested()) : -1]:
        if name == "op" and jit:
            continue
        if (found := fault(name, device)) is None:
            return name, faults
        faults.append(f"the {TITLES[name]} is unavailable: {found}")
    return "plain", faults


def scan(
    tensors: Sequence[tf.Tensor], limits: tuple[int, ...], enabled: tf.Tensor, device: str
) -> tf.Tensor:
    name, faults = choose(device, jit=graphs.in_xla())
    if faults:
        cost = "exact, but much slower" if name == "plain" else "just as exact"
        _warn(
            name,
            f"falling back to the {TITLES[name]} ({cost}): {'; '.join(faults)}. {remedy(device)}",
        )
    if name == "op" and _kind(device) == "CPU" and graphs.current_graph() is not None:
        return op.scan_when_ready(tensors, limits, enabled)
    return ROUTES[name](tensors, limits, enabled)


def remedy(device: str) -> str:
    if _kind(device) == "GPU" and not (status := cuda_status())[0]:
        return status[1]
    return f"To build probe for this TensorFlow (2.19 or newer), run: {REBUILD}"


def fault(name: str, device: str) -> str | None:
    """Why a native route does not work on this device; None if it does."""
    key = (name, _kind(device))
    if key not in _faults:
        try:
            with tf.init_scope(), tf.device(device):
                _self_test(ROUTES[name], _kind(device))
            _faults[key] = None
        except Exception as error:
            _faults[key] = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    return _faults[key]


def _kind(device: str) -> str:
    return tf.DeviceSpec.from_string(device).device_type


def _self_test(route: Scan, kind: str) -> None:
    values = np.array([0, 1, -3e-8, 6e-5, 6e4, np.inf, np.nan] * 11)
    arrays = [values.astype(dtype) for dtype in formats.DTYPES]
    limits = formats.limits("float8_e5m2", 2.0)
    records = route([tf.constant(array) for array in arrays], limits, tf.constant(1, tf.int64))
    if _kind(records.device) != kind:
        raise RuntimeError(f"it was built without a {kind} kernel")
    expected, _ = scan_on_host(arrays, [""] * len(arrays), limits, instruction_set="portable")
    if not record.agree(records.numpy(), expected):
        raise RuntimeError("it gave wrong counts in a self-test")
