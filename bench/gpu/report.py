"""The table and the verdicts, from what was measured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Row = dict[str, Any]

_LABELS = ("tensors", "dtype", "data")
_CONTENDERS = (
    *("probe", "ring", "read", "branchless", "per-block", "per-warp"),
    *("cub", "cupy", "isfinite"),
)
_WORKLOADS = 36
_STEP_TARGETS = {"gradients": 0.01, "activations": 0.05}


def targets(rows: list[Row]) -> list[dict[str, Any]]:
    """The targets set for an H100, each judged by its worst data set."""
    large32, large16 = (_where(rows, tensors="large", dtype=d) for d in ("float32", "float16"))
    resnet = _where(rows, tensors="resnet50")
    recording = [_us(row, "ring") for row in resnet if _us(row, "ring")]
    return [
        _judge("large float32: 85% of the read", _lead(large32, "read"), 4, min, 0.85, "{:.0%}"),
        _judge("large float16: 70% of the read", _lead(large16, "read"), 4, min, 0.70, "{:.0%}"),
        _judge("ResNet-50: 2 launches", [row["launches"] for row in resnet], 12, max, 2, "{}"),
        _judge("ResNet-50: 80 us", recording, 12, max, 80, "{:.1f} us"),
        _judge("ahead of CUB", _lead(rows, "cub"), _WORKLOADS, min, 1, "{:.2f}x"),
    ]


def scaled_targets(rows: list[Row]) -> list[dict[str, Any]]:
    """A block format takes two passes, and three if the tensor's largest value comes first."""
    judged, large = [], _where(rows, tensors="large")
    for name, share in {"mxfp8": 1 / 2, "nvfp4": 1 / 3}.items():
        timed = [row for row in large if _us(row, name) and _us(row, "read")]
        shares = [_us(row, "read") / _us(row, name) for row in timed]
        judged.append(
            _judge(f"large {name}: {share:.0%} of the read", shares, 12, min, share, "{:.0%}")
        )
    return judged


def step_targets(step: Row | None, model: str = "GPT-2") -> list[dict[str, Any]]:
    """A target is met or missed only if the whole 95% interval is on that side of it."""
    judged = []
    for variant, bound in _STEP_TARGETS.items():
        verdict, figure = "not measured", ""
        if step:
            added = step["overhead"][variant]
            verdict = "met" if added["high"] <= bound else "too close"
            verdict = "missed" if added["low"] > bound else verdict
            figure = "adds {value:.2%} ({low:.2%} to {high:.2%})".format(**added)
        judged.append(
            {"name": f"{model}, {variant}: {bound:.0%}", "verdict": verdict, "worst": figure}
        )
    return judged


def render(results: dict[str, Any]) -> str:
    lines = [f"CUDA: {results['status']}", ""]
    for stage in results["stages"]:
        line = f"{stage['name']:<20}{stage['outcome']:<11}{stage['seconds']:4.0f} s  "
        lines.append(
            (line + ("" if stage["outcome"] == "passed" else stage["detail"][:200])).rstrip()
        )
    rows, steps = (
        results["timings"],
        {"": results["step"], " in PyTorch": results.get("torch_step")},
    )
    if not rows and not any(steps.values()):
        return "\n".join([*lines, "", "Nothing was timed."])
    if rows:
        lines += ["", "Median microseconds on the GPU; GB/s and 'of read' are probe's."]
        errors = {f"{name}: {why[:200]}" for row in rows for name, why in row["errors"].items()}
        lines += [*_table(rows), *sorted(errors)[:10]]
    for where, step in steps.items():
        if step:
            timing = f"{step['unwatched_ms']:.1f} ms unwatched, in {step['rounds']} paired rounds"
            lines += ["", f"GPT-2's training step{where} on {step['device']}: {timing}."]
    lines += ["", "Targets for an H100:"]
    for target in results["targets"]:
        lines.append(f"  {target['name']:<32} {target['verdict']:<14}{target['worst']}".rstrip())
    return "\n".join(lines)


def _table(rows: list[Row]) -> list[str]:
    cells = [[*_LABELS, "GB/s", "of read", *_CONTENDERS]]
    for row in rows:
        times = [_us(row, name) for name in _CONTENDERS]
        share = _lead([row], "read")
        cells.append(
            [
                *(row[label] for label in _LABELS),
                f"{row['bytes'] / _us(row, 'probe') / 1000:.0f}",
                f"{share[0]:.0%}" if share else "-",
                *(f"{time:.1f}" if time else "failed" for time in times),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = "<" * len(_LABELS) + ">" * (len(widths) - len(_LABELS))
    layout = "  ".join(f"{{:{align}{width}}}" for align, width in zip(aligns, widths, strict=True))
    return [layout.format(*line) for line in cells]


def _where(rows: list[Row], **labels: str) -> list[Row]:
    return [row for row in rows if labels.items() <= row.items()]


def _us(row: Row, contender: str) -> float:
    return row["median_us"].get(contender, 0.0)


def _lead(rows: list[Row], rival: str) -> list[float]:
    """probe's speed as a multiple of the rival's, where that was measured."""
    return [_us(row, rival) / _us(row, "probe") for row in rows if _us(row, rival)]


def _judge(
    name: str, values: list[float], expected: int, worst_of: Callable, bound: float, style: str
) -> dict[str, Any]:
    if not values:
        return {"name": name, "verdict": "not measured", "worst": ""}
    worst = worst_of(values)
    if worst_of(worst, bound) != bound:
        verdict = "missed"
    else:
        verdict = "met" if len(values) == expected else "incomplete"
    return {"name": name, "verdict": verdict, "worst": f"worst: {style.format(worst)}"}
