"""Headless Chromium, from PATH."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def launched() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM,
            chromium_sandbox=os.geteuid() != 0,  # it will not start as root with one
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking"],
        )
        with contextlib.closing(browser):
            yield browser
