"""Which loss scale to use, and which formats would fit."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe._analysis import names
from probe._analysis.cast import highest_bits, range_error
from probe._analysis.dialects import dialect
from probe._analysis.masks import without_mask
from probe._analysis.reading import tracks
from probe._analysis.spectrum import Spectra, Spectrum, noise_in
from probe._analysis.thresholds import (
    FLUSHED_HEADROOM_BITS,
    HEADROOM_BITS,
    STARVED_GRADIENT,
    TOLERATED_ERROR,
    UNTAPPED_BITS,
)
from probe._core.formats import TARGETS, Format, target_format
from probe._core.roles import Role, is_scaled, role_of
from probe._core.tables import share
from probe._core.text import counted, number, table
from probe._core.zones import Zones
from probe._storage.run_data import RunData

_BITS = np.arange(-128, 256)
_LAYERS_SHOWN = 24
_RANGE_ONLY = (
    "This judges only the range of the recorded tensors, not the ops inside layers, such as a "
    "norm's square."
)


@dataclass(frozen=True)
class Outcome:
    """What a cast at `scale` is predicted to do. The shares are of the non-zero values.

    `error` is the relative error that underflow and subnormals add to the worst tensor.
    `fits` means that nothing overflows and that error is at most 1%.
    """

    scale: float
    underflow: float
    subnormal: float
    overflow: float
    error: float
    fits: bool


@dataclass(frozen=True, repr=False)
class ScaleAdvice:
    """Scales from `lowest` to `highest` are predicted to be safe; both are None if none is.

    `best` is None if the run holds nothing to judge by, or it failed in its forward pass.
    """

    target: str
    best: float | None
    lowest: float | None
    highest: float | None
    scales: dict[float, Outcome]
    """For each power of two around the safe range."""
    formats: dict[str, Outcome]
    """For each format, all gradients under the one scale that suits it best."""
    layers: dict[str, dict[str, Outcome]]
    """For each layer and format, each tensor at its own best scale: the worst of them."""
    caveats: tuple[str, ...]
    obstacle: str = ""
    """What is wrong in the forward pass, which no scale can cure."""

    def __repr__(self) -> str:
        parts = [verdict(self), *self.caveats]
        parts = ["\n".join(textwrap.fill(part, 100) for part in parts)]
        if self.scales:
            parts += [_scale_table(self), _format_table(self)]
        return "\n\n".join(parts)


def advise_scale(run: RunData, target: str | None) -> ScaleAdvice:
    format = target_format(run.target if target is None else target)
    spectra = Spectra(run)
    for name, history in tracks(run, "weighing loss scales"):
        spectra.add(name, history)
    return advise(spectra, format)


def advise(spectra: Spectra, target: Format) -> ScaleAdvice:
    noise = noise_in(spectra.tensors)
    tensors = [t for t in map(without_mask, spectra.tensors) if t.peak and t.name not in noise]
    gradients = [tensor for tensor in tensors if is_scaled(tensor.name)]
    caveats = _caveats(spectra)
    if obstacle := _spoilt_forward(spectra):
        return ScaleAdvice(target.name, None, None, None, {}, {}, {}, (), obstacle)
    if flushed_below := _flushed_below(spectra, gradients):
        caveats.append(
            "Most gradients were zero, or nearly, when they were recorded, so this is a first "
            "estimate. Record a few steps at that scale and ask again; if they are still all "
            "zero, underflow is not the cause."
        )
        best = 2.0 ** (highest_bits(flushed_below, target) - FLUSHED_HEADROOM_BITS)
        return ScaleAdvice(
            target.name, best, None, None, {}, {}, {}, (*caveats, _range_only(spectra.run))
        )
    if not gradients:
        return ScaleAdvice(target.name, None, None, None, {}, {}, {}, tuple(caveats))

    top = _highest(spectra, gradients, target)
    safe = _safe_bits(gradients, target, top)
    has_taps = any(role_of(t.name) is Role.ACTIVATION_GRADIENT for t in gradients)
    headroom = HEADROOM_BITS + (0 if has_taps else UNTAPPED_BITS)
    bits = top - headroom
    if len(safe):
        bits = max(bits, int(safe[0]))
        # A format with float32's range needs no scaling.
        bits = 0 if target.max_exponent > 64 and safe[0] <= 0 <= top else bits
    bottom = max(min(bits - 8, safe[0] - 8 if len(safe) else bits), bits - 48)
    shown = sorted({*range(bottom, min(top, bits + 16) + 4), 0})
    obstacle = _too_large_forward(spectra.run, tensors, target)
    has_range = len(safe) and not obstacle
    return ScaleAdvice(
        target.name,
        2.0**bits,
        2.0 ** int(safe[0]) if has_range else None,
        2.0**top if has_range else None,
        {2.0**n: _outcome(gradients, target, n, top) for n in shown},
        {name: _at_best(gradients, format) for name, format in TARGETS.items()},
        _by_layer(tensors),
        (*caveats, _range_only(spectra.run)),
        obstacle or _passing_forward(spectra),
    )


def _range_only(run: RunData) -> str:
    return f"{_RANGE_ONLY} {dialect(run).check_inside}"


def _spoilt_forward(spectra: Spectra) -> str:
    failure, say = spectra.failure, dialect(spectra.run)
    if not (failure and spectra.spoilt_forward[[failure.onset, failure.telling]].any()):
        return ""
    first = failure.onset + np.argmax(spectra.spoilt_forward[failure.onset :])
    return (
        f"No loss scale can help: the forward pass gives inf or NaN at step "
        f"{spectra.run.steps[first]:,}, before any scale is applied. "
        f"{say.find_nan} {say.plan}"
    )


def _passing_forward(spectra: Spectra) -> str:
    """The run went on, so its other steps still show which scales suit the gradients."""
    end = spectra.failure.onset if spectra.failure else None
    steps = spectra.run.steps[:end][spectra.spoilt_forward[:end]]
    if not len(steps):
        return ""
    return (
        f"No loss scale cures the inf or NaN that the forward pass gives in "
        f"{counted(len(steps), 'step')}, first at step {steps[0]:,}: it comes before any scale is "
        f"applied. {dialect(spectra.run).find_nan}"
    )


def _too_large_forward(run: RunData, tensors: list[Spectrum], target: Format) -> str:
    """The 8-bit formats give each activation a scale of its own."""
    activations = [t for t in tensors if role_of(t.name) is Role.ACTIVATION]
    worst = max(activations, key=lambda tensor: tensor.peak, default=None)
    if target.name != "float16" or not worst or worst.peak <= target.max:
        return ""
    return (
        f"No loss scale can make {target.name} safe: {worst.name} reaches {number(worst.peak)} in "
        f"the forward pass, which is not scaled. {dialect(run).plan}"
    )


def _safe_bits(gradients: list[Spectrum], target: Format, top: int) -> np.ndarray:
    """Small values add little to a norm, but Adam magnifies them, so their count matters too."""
    bits = _BITS[top >= _BITS]
    total, zones = np.sum([t.histogram for t in gradients], axis=0), Zones.of(target)
    flushed = np.array([zones.counts(total, n)[0] for n in bits]) / total.sum()
    is_accurate = _errors(gradients, target, bits) <= TOLERATED_ERROR
    return bits[is_accurate & (flushed <= flushed.min(initial=1) + TOLERATED_ERROR)]


def _flushed_below(spectra: Spectra, gradients: list[Spectrum]) -> float | None:
    """An unscaled size that the gradients were under, if nearly all of them were flushed."""
    run, half = spectra.run, TARGETS["float16"]
    recorded = [n for n in run.names if is_scaled(n) and run.dtype(n)]
    if run.compute_dtype != half.name or not recorded or not spectra.sound.any():
        return None
    scale = spectra.scale[spectra.sound].max()
    peak = max((tensor.peak for tensor in gradients), default=0)
    return (
        max(peak, half.min_subnormal / 2 / scale)
        if peak * scale < STARVED_GRADIENT * half.min_subnormal
        else None
    )


def _highest(spectra: Spectra, gradients: list[Spectrum], target: Format) -> int:
    top = highest_bits(max(tensor.peak for tensor in gradients), target)
    # A step that overflowed shows a limit, even in a tensor that was not recorded.
    end = spectra.failure.onset if spectra.failure else None
    is_overflow = spectra.run.nonfinite_gradient & ~spectra.spoilt_forward
    overflowed = spectra.scale[:end][is_overflow[:end]]
    if len(overflowed) and spectra.run.compute_dtype == target.name:
        top = min(top, math.ceil(math.log2(overflowed.min())) - 1)
    return top


def _caveats(spectra: Spectra) -> list[str]:
    run, caveats = spectra.run, []
    if spectra.failure:
        step = run.steps[spectra.failure.onset]
        caveats.append(f"Steps from {step:,} on are left out: they are non-finite. See findings().")
    if not any(role_of(name) is Role.ACTIVATION_GRADIENT for name in run.names):
        caveats.append(
            "Only weight gradients were recorded. Activation gradients are usually smaller and "
            f"underflow first: record {dialect(run).add_taps} before choosing a low scale."
        )
    return caveats


def _errors(tensors: Sequence[Spectrum], target: Format, bits: np.ndarray) -> np.ndarray:
    histograms = np.array([h for tensor in tensors for h in (tensor.histogram, tensor.late)])
    return range_error(histograms, target, bits).max(axis=0)


def _outcome(tensors: Sequence[Spectrum], target: Format, bits: int, top: int) -> Outcome:
    counts = Zones.of(target).counts(np.sum([t.histogram for t in tensors], axis=0), bits)
    underflow, subnormal, _, overflow = (counts / counts.sum()).tolist()
    error = float(_errors(tensors, target, np.array([bits]))[0])
    fits = bits <= top and error <= TOLERATED_ERROR
    return Outcome(2.0**bits, underflow, subnormal, overflow, error, fits)


def _at_best(tensors: Sequence[Spectrum], target: Format) -> Outcome:
    top = highest_bits(max(tensor.peak for tensor in tensors), target)
    # In 16 bits no one scales an activation, and bfloat16's gradients need no scale either.
    is_unscaled = target.name == "bfloat16" or (
        target.name == "float16" and not is_scaled(tensors[0].name)
    )
    return _outcome(tensors, target, 0 if is_unscaled else top, top)


def _by_layer(tensors: list[Spectrum]) -> dict[str, dict[str, Outcome]]:
    layer_of = names.layers([tensor.name for tensor in tensors])
    members: dict[str, list[Spectrum]] = {}
    for tensor in tensors:
        members.setdefault(layer_of[tensor.name], []).append(tensor)
    return {
        layer: {
            name: max((_at_best([t], format) for t in own), key=lambda o: (not o.fits, o.error))
            for name, format in TARGETS.items()
        }
        for layer, own in members.items()
    }


def power(scale: float) -> str:
    exponent = f"2^{round(math.log2(scale))}"
    return f"{exponent} ({scale:,.0f})" if 1 <= scale < 1e10 else exponent


def verdict(advice: ScaleAdvice) -> str:
    if advice.obstacle and advice.best and advice.lowest:
        return f"{advice.obstacle} For the gradients alone, the best is {power(advice.best)}."
    if advice.obstacle:
        return advice.obstacle
    if advice.best is None:
        return "No loss scale can be advised: the run has no finite, non-zero gradient."
    best = f"Best loss scale for {advice.target}: {power(advice.best)}."
    if advice.lowest and advice.highest:
        return f"{best} Predicted safe from {power(advice.lowest)} to {power(advice.highest)}."
    if advice.scales:
        return f"{best} No one scale is predicted to keep every tensor within 1%."
    return best


def _scale_table(advice: ScaleAdvice) -> str:
    marks = {
        1.0: "unscaled",
        advice.lowest: "lowest",
        advice.highest: "highest",
        advice.best: "best for the gradients" if advice.obstacle else "best",
    }
    rows = [["scale", "underflow", "subnormal", "overflow", "worst error", ""]]
    for index, (scale, outcome) in enumerate(reversed(advice.scales.items())):
        if scale in marks or index % 4 == 0:
            shares = (outcome.underflow, outcome.subnormal, outcome.overflow, outcome.error)
            cells = [share(min(value, 1), 1) for value in shares]
            rows.append([power(scale).split()[0], *cells, marks.get(scale, "")])
    return "Predicted, as shares of the non-zero gradient values:\n" + table(rows, ">>>>><")


def describe_fit(outcome: Outcome) -> str:
    if outcome.fits:
        return "fits"
    return f"{outcome.error:.0%} error" if outcome.error > TOLERATED_ERROR else "overflows"


def _format_table(advice: ScaleAdvice) -> str:
    worst_first = sorted(advice.layers.items(), key=lambda i: sum(o.fits for o in i[1].values()))
    shown = {"all gradients, one scale": advice.formats, **dict(worst_first[:_LAYERS_SHOWN])}
    rows = [[layer, *map(describe_fit, fits.values())] for layer, fits in shown.items()]
    rest = len(worst_first) - _LAYERS_SHOWN
    return (
        "Predicted fit of each format's range (its mantissa is not judged):\n"
        + table([["", *TARGETS], *rows], "<" + ">" * len(TARGETS))
        + (f"\nand {rest:,} more layers, in .layers" if rest > 0 else "")
    )
