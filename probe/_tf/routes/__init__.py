"""The three routes from a step into a ring, and the choice between them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from probe._core import formats, record
from probe._core.native import REBUILD
from probe._core.warn import WarnOnce
from probe._recording.ring import NO_RUN
from probe._recording.sites import Site
from probe._scan.device import cuda_status
from probe._scan.host import scan_on_host
from probe._tf.private import graphs
from probe._tf.routes import op, plain, xla
from probe._tf.routes.device_ring import DeviceRing, device_kind
from probe._tf.routes.native_ring import NativeRing
from probe._tf.routes.plain_ring import PlainRing

TITLES = {"op": "custom op", "xla": "XLA custom call", "plain": "plain TensorFlow ops"}

_faults: dict[tuple[str, str], str | None] = {}
_warn = WarnOnce()


def requested() -> str:
    """The first route to try."""
    name = os.environ.get("PROBE_ROUTE") or "op"
    if name not in TITLES:
        raise ValueError(f"PROBE_ROUTE is {name!r}; choose from {', '.join(TITLES)}")
    return name


def choose(device: str, *, jit: bool) -> tuple[str, list[str]]:
    """The first route that works, and what is wrong with those before it."""
    names = list(TITLES)
    faults: list[str] = []
    for name in names[names.index(requested()) : -1]:
        if name == "op" and jit:
            continue
        if (found := fault(name, device)) is None:
            return name, faults
        faults.append(f"the {TITLES[name]} is unavailable: {found}")
    return "plain", faults


def new_ring(device: str | None, capacity: int) -> DeviceRing:
    """For the code that is being run or traced. With no `device`, on TensorFlow's default."""
    # Not tf.device(""), which means the CPU.
    with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
        device = graphs.hidden_variable(tf.constant(0.0)).device
    if route_here(device) == "plain":
        return PlainRing(device, capacity)
    return NativeRing(device, capacity, route_here)


def peaks(tensors: Sequence[tf.Tensor], device: str) -> tf.Tensor:
    """A float64 vector. Its largest is the tensors' largest magnitude: inf if any is inf or NaN."""
    return {"op": op, "xla": xla, "plain": plain}[route_here(device)].peaks(tensors)


def route_here(device: str) -> str:
    name, faults = choose(device, jit=graphs.in_xla())
    if faults:
        cost = "exact, but much slower" if name == "plain" else "just as exact"
        _warn(
            name,
            f"falling back to the {TITLES[name]} ({cost}): {'; '.join(faults)}. {remedy(device)}",
        )
    return name


def remedy(device: str) -> str:
    if device_kind(device) == "GPU" and not (status := cuda_status())[0]:
        return status[1]
    return f"To build probe for this TensorFlow (2.19 or newer), run: {REBUILD}"


def fault(name: str, device: str) -> str | None:
    """Why a native route does not work on this device; None if it does."""
    key = (name, device_kind(device))
    if key not in _faults:
        try:
            with tf.init_scope(), tf.device(device):
                _self_test(NativeRing(device, 1, lambda device: name))
            _faults[key] = None
        except Exception as error:
            _faults[key] = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    return _faults[key]


def _self_test(ring: DeviceRing) -> None:
    values = np.array([0, 1, -3e-8, 6e-5, 6e4, np.inf, np.nan] * 11)
    arrays = [values.astype(dtype) for dtype in formats.DTYPES]
    limits, site = formats.limits("float8_e5m2", 2.0), Site(0, len(arrays), NO_RUN, False)
    ring.open(limits, 1)
    try:
        ring.writer()(site, [tf.constant(array) for array in arrays], [])
        ring.wait()
        taken = ring.take()
    finally:
        ring.close()
    expected, _ = scan_on_host(arrays, [""] * len(arrays), limits, instruction_set="portable")
    if not record.agree(taken.rows, expected):
        raise RuntimeError(taken.complaint or "it gave wrong counts in a self-test")
