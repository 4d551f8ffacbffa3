"""The time that a run's reports take, and the size of its page: python -m bench.report_size DIR"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.results import Row, as_table, exactly
from probe._core.timing import Estimate, estimate, timed

_SECTION, _REPEATS = "reports", 3
_FINDINGS = "import probe, sys; probe.load(sys.argv[1]).findings()"


def _in_new_processes(*arguments: object) -> Estimate:
    command = [sys.executable, *map(str, arguments)]
    run = timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
    return estimate([run() for _ in range(_REPEATS)])


def _opening(page: Path, chromium: str) -> Estimate:
    from playwright.sync_api import sync_playwright

    def seconds() -> float:
        # A new browser each time, so that nothing is cached.
        with playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu"]
        ) as browser:
            tab = browser.new_page()
            shown = "#detail-name:not(:empty)"
            return timed(lambda: (tab.goto(page.as_uri()), tab.wait_for_selector(shown)))()

    with sync_playwright() as playwright:
        return estimate([seconds() for _ in range(_REPEATS)])


def reports(logdir: Path) -> Iterator[Row]:
    yield Row(_SECTION, "findings()", _in_new_processes("-c", _FINDINGS, logdir), "s", at_most=5)
    with tempfile.TemporaryDirectory() as folder:
        report, page = ("-m", "probe", "report", logdir), Path(folder, "page.html")
        yield Row(_SECTION, "--html", _in_new_processes(*report, "--html", page), "s", at_most=10)
        yield Row(_SECTION, "its size", exactly(page.stat().st_size / 1e6), "MB", at_most=8)
        if chromium := shutil.which("chromium"):
            yield Row(_SECTION, "opening it", _opening(page, chromium), "s", at_most=2)
        events = _in_new_processes(*report, "--tensorboard", Path(folder, "events"))
        yield Row(_SECTION, "--tensorboard", events, "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logdir", type=Path)
    print(as_table(list(reports(parser.parse_args().logdir))))
