"""The time and memory that a long run's report takes, and the size of its page.

python -m bench.report_size [--steps 100000] [--tensors 200]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.browser import CHROMIUM, launched
from tests.synthetic import write_long_run


def measure(title: str, *arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(
        f"{title}: {wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MiB", flush=True
    )


def megabytes(path: Path) -> str:
    return f"{sum(file.stat().st_size for file in [path, *path.rglob('*')]) / 1e6:.2f} MB"


def open_page(page: Path) -> None:
    with launched() as browser:
        tab = browser.new_page()
        started = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("#detail-name:not(:empty)")
        print(f"page opens in {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--tensors", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        logdir, page, events = (Path(temporary, name) for name in ("run", "page.html", "events"))
        short = write_long_run(Path(temporary, "short"), 256, args.tensors, 100)
        short.findings()
        started = time.process_time()
        short.findings()
        print(f"findings() of 256 steps: {1000 * (time.process_time() - started):.0f} ms of CPU")

        write_long_run(logdir, args.steps, args.tensors, args.steps * 2 // 3)
        print(f"{args.steps:,} steps of {args.tensors:,} tensors: {megabytes(logdir)}", flush=True)
        measure("findings()", "-c", "import probe, sys; probe.load(sys.argv[1]).findings()", logdir)
        measure("report --html", "-m", "probe", "report", logdir, "--html", page)
        measure("report --tensorboard", "-m", "probe", "report", logdir, "--tensorboard", events)
        print(f"page: {megabytes(page)}; events: {megabytes(events)}")
        if CHROMIUM:
            open_page(page)


if __name__ == "__main__":
    main()
