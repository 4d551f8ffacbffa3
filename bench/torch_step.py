"""probe beside PyTorch's own ways to look at gradients: python -m bench.torch_step"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.nn.utils import clip_grad_norm_

import probe
from bench import results, shapes
from bench.gpu.sizes import Size
from bench.gpu.torch_transformer import Training
from bench.results import Row
from probe._core.timing import estimate, interleave
from probe._overhead.upkeep import Upkeep

GRADIENTS = {
    "ResNet-50": shapes.resnet50,
    "GPT-2": shapes.gpt2,
    "200 small tensors": lambda: [(32, 32)] * 200,
    "tiny MLP": lambda: [(128, 128), (128,)] * 4,
}
_SMALL = Size(blocks=2, width=128, heads=4, vocabulary=1000, length=64, batch=8)
_CLIP, _HISTC = "clip_grad_norm_", "torch.histc of each"


def _timed(action: Callable[[], object], device: str) -> Callable[[], float]:
    """On one thread of a CPU it is that thread's time, which other processes disturb less."""
    is_alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if is_alone else time.perf_counter

    def run() -> float:
        start = clock()
        action()
        getattr(torch, device).synchronize()
        return clock() - start

    return run


def _histograms(model: torch.nn.Module) -> list[torch.Tensor]:
    return [torch.histc(parameter.grad, 128) for parameter in model.parameters()]


def on_the_same_gradients(name: str, device: str, seconds: float) -> Iterator[Row]:
    model = torch.nn.ParameterList(torch.empty(shape, device=device) for shape in GRADIENTS[name]())
    for parameter in model:
        parameter.grad = 1e-3 * torch.randn_like(parameter)
    loss, parameters = torch.ones((), device=device), list(model.parameters())
    with tempfile.TemporaryDirectory() as logdir, probe.Probe(model, logdir=logdir) as watcher:
        record = _timed(lambda: watcher.record(loss=loss), device)
        record()
        upkeep = Upkeep(watcher._session.pipeline)
        watcher._session.patches.remove_all()  # so that clipping pays nothing for being watched
        turns = {
            "record": lambda: upkeep.after_step(record()),
            _CLIP: _timed(lambda: clip_grad_norm_(parameters, 1e9), device),
            _HISTC: _timed(lambda: _histograms(model), device),
        }
        times = interleave(turns, seconds=seconds, min_rounds=10)
        times["record"] += upkeep.seconds_per_step()
    clip = times.pop(_CLIP)
    yield Row(name, _CLIP, estimate(clip * 1e3), "ms", f"{len(clip):,} rounds")
    for label, own in times.items():
        yield Row(name, label, estimate(own / clip), at_most=1 if label == "record" else None)


def in_a_step(device: str, seconds: float) -> Iterator[Row]:
    """Each contender has its own model. The hooks of the Probes are on for all of them."""

    def trainer(name: str, logdir: str) -> Callable[[], float]:
        training = Training(_SMALL, device)
        model, watcher = training.model, None
        if name.startswith("record"):
            watcher = training.watcher(logdir, taps=name != "record")
            watchers.append(watcher)
        after = {
            _CLIP: lambda loss: clip_grad_norm_(model.parameters(), 1e9),
            _HISTC: lambda loss: _histograms(model),
        }.get(name, lambda loss: watcher and watcher.record(loss=loss))

        def step() -> None:
            with torch.autograd.set_detect_anomaly(name == "detect_anomaly"):
                training.step(after)

        step()
        if not watcher:
            return _timed(step, device)
        upkeep = upkeeps[name] = Upkeep(watcher._session.pipeline)
        return lambda: upkeep.after_step(_timed(step, device)())

    names = ["unwatched", "unwatched again", "record", "record, every module tapped"]
    watchers: list[probe.Probe] = []
    upkeeps: dict[str, Upkeep] = {}
    with tempfile.TemporaryDirectory() as logdir:
        turns = {name: trainer(name, logdir) for name in [*names, _CLIP, _HISTC, "detect_anomaly"]}
        times = interleave(turns, seconds=seconds, min_rounds=10)
        for name, upkeep in upkeeps.items():
            times[name] += upkeep.seconds_per_step()
        for watcher in watchers:
            watcher.close()
    base, section = times.pop("unwatched"), "a small transformer's step"
    yield Row(section, "unwatched", estimate(base * 1e3), "ms", f"{len(base):,} rounds")
    yield from (Row(section, name, estimate(own / base - 1), "%") for name, own in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradients", nargs="*", choices=GRADIENTS, default=list(GRADIENTS))
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each table")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.filterwarnings("error", "probe")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"PyTorch {torch.__version__} on {device}, with {args.threads} of the CPU's threads")
    tables = [on_the_same_gradients(name, device, args.seconds) for name in args.gradients]
    for rows in [*tables, in_a_step(device, 3 * args.seconds)]:
        print(f"\n{results.as_table(list(rows))}", flush=True)


if __name__ == "__main__":
    main()
