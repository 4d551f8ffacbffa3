"""What keeps a step's arithmetic off fast 16-bit hardware."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from probe._core.text import listing
from probe._explain.program.graph import HALVES, Node, source
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._explain.wording.places import locate
from probe._findings.finding import Finding, Severity, diagnosis
from probe._findings.parts import Cause

ALIGNMENT = 8
_FIRST_CAPABILITY = {"float16": (7, 0), "bfloat16": (8, 0)}
_CPU_FLAGS = {
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
}
_SHOWN = 5


def device_obstacles(format_name: str) -> Iterator[Finding]:
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        details = tf.config.experimental.get_device_details(gpus[0])
        capability, needed = details.get("compute_capability"), _FIRST_CAPABILITY[format_name]
        if capability and tuple(capability) < needed:
            yield diagnosis(
                "warning",
                "slow-device",
                Cause(stage=details.get("device_name", gpus[0].name)),
                f"This GPU has compute capability {capability[0]}.{capability[1]}; Tensor Cores "
                f"for {format_name} need {needed[0]}.{needed[1]}.",
                "use float32 here"
                + (", or mixed_float16." if tuple(capability) >= (7, 0) else "."),
            )
        return
    flags: set[str] = set()
    with contextlib.suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split())
    is_emulated = bool(flags) and not flags & _CPU_FLAGS[format_name]
    message = "TensorFlow sees no GPU, so there are no Tensor Cores."
    if is_emulated:
        message += (
            f" This CPU has no {format_name} arithmetic: each op converts to float32 and back."
        )
    fix = "use float32 here. If you have a GPU, check tf.config.list_physical_devices('GPU')."
    yield diagnosis(
        "warning" if is_emulated else "note", "slow-device", Cause(stage="CPU"), message, fix
    )


def graph_obstacles(step: Step, severity: Severity) -> Iterator[Finding]:
    forward = [n for n in step.nodes if not n.origin.backward and not n.is_recording]
    heavy = [
        node
        for node in forward
        if node.does(Does.CONTRACTS | Does.CONVOLVES) and "Depthwise" not in node.name
    ]
    unaligned = {node: sizes for node in heavy if node.is_half and (sizes := _unaligned(node))}
    if unaligned:
        listed = {
            f"{_label(n)} ({', '.join(map(str, sizes))})": 0 for n, sizes in unaligned.items()
        }
        yield diagnosis(
            severity,
            "unaligned-sizes",
            locate(step, next(iter(unaligned))),
            f"Sizes that are not multiples of {ALIGNMENT} are padded or kept off Tensor Cores: "
            f"{_listing(list(listed))}.",
            f"make units, channels, the vocabulary and the batch multiples of {ALIGNMENT}.",
        )
    wide = [node for node in heavy if not node.is_half]
    if wide:
        yield diagnosis(
            severity,
            "float32-products",
            locate(step, wide[0]),
            f"These multiply in float32: {_listing(list(dict.fromkeys(map(_label, wide))))}.",
            "set the dtype policy before building these layers, and drop their dtype argument.",
        )
    yield from _casts(step, forward, severity)


def _casts(step: Step, forward: list[Node], severity: Severity) -> Iterator[Finding]:
    """Casts of activations. Those of the weights, the batch and the model's output are needed."""
    outputs = {source(value) for value in step.model_outputs}
    sizes: collections.Counter[Node] = collections.Counter()
    for node in forward:
        if node.does(Does.CASTS) and node.is_half and node.inputs[0].is_floating:
            origin = source(node.outputs[0])
            is_activation = (
                origin in step.learned
                and not origin.node.does(Does.READS)
                and "Gather" not in origin.node.name
            )
            if is_activation and origin not in outputs and not node.origin.optimizer:
                sizes[node] = node.outputs[0].size or 0
    if sizes:
        ranked = [node for node, _ in sizes.most_common()]
        down = sum(node.outputs[0].dtype in HALVES for node in sizes)
        yield diagnosis(
            "note" if step.is_compiled else severity,
            "casts",
            locate(step, ranked[0]),
            f"Activations are cast between formats ({len(sizes) - down} up, {down} down), "
            f"{sum(sizes.values()):,} values in all, and again on the way back. Largest first: "
            f"{_listing(list(dict.fromkeys(map(_label, ranked))))}.",
            "keep neighbouring layers in one dtype, or use jit_compile=True, which fuses casts.",
        )


def _unaligned(node: Node) -> list[int]:
    operands = [value.shape for value in node.inputs]
    dimensions: list[Any] = []
    if node.does(Does.CONVOLVES):
        operands = operands[1:2]  # The filter, whose last two axes are the channels.
    for shape in operands:
        dimensions += shape[-2:] if shape else []
    if node.name == "Einsum":
        dimensions = [shape[-1] for shape in (*operands, node.outputs[0].shape) if shape]
    return sorted({size for size in dimensions if size and size % ALIGNMENT})


def _label(node: Node) -> str:
    return "/".join(node.origin.layers[1:] or node.origin.layers) or node.name


def _listing(items: list[str]) -> str:
    return listing(items, _SHOWN, "; ")
