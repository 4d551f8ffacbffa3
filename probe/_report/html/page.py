"""The report as one HTML file that works offline."""

from __future__ import annotations

import base64
import hashlib
import string
from importlib import resources
from pathlib import Path
from typing import Any

from bokeh.util.paths import bokehjs_path

from probe._core.formats import TARGETS
from probe._core.zones import Zones
from probe._report.html import histories, prose
from probe._report.html.curves import curves
from probe._report.html.tables import tables
from probe._report.json import to_json
from probe._report.model.layer_map import STATES
from probe._report.model.report import Report
from probe._report.text.headline import counts_note, headline
from probe._storage.run_data import RunData

_MOST_BYTES = 7_800_000
_LIBRARY = ("js/bokeh.min.js", "js/bokeh-api.min.js")
# They are joined into one module, so each can use what those before it define.
_SCRIPTS = (
    *("text", "data", "state", "search", "readout", "plot", "step_axis"),
    *("curves", "layer_map", "history", "scale", "table", "findings", "main"),
)


class Page:
    """Reads along with `make_report`."""

    def __init__(self, run: RunData, path: Path) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder; give a file, such as report.html")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._histories = path, histories.Histories(run)
        self.add = self._histories.add

    def finish(self, report: Report) -> None:
        library = "\n".join((bokehjs_path() / name).read_text("utf-8") for name in _LIBRARY)
        script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
        parts = {
            "library": library,
            "script": script,
            "hashes": " ".join(map(_hash, (library, script))),
            "style": _asset("page.css"),
            "headline": prose.escaped(headline(report.run)),
            "findings": prose.findings(report),
            "advice": prose.advice(report),
            "layer_errors": prose.layer_errors(report),
            "note": prose.escaped(counts_note(report.run)),
            "data": _json({**_constants(report.run), **tables(report), "curves": curves(report)}),
        }
        template = string.Template(_asset("page.html"))
        room = _MOST_BYTES - len(template.substitute(parts, histories="").encode())
        page = template.substitute(parts, histories=_json(self._histories.packed(report, room)))
        self._path.write_text(page, encoding="utf-8")


def _constants(run: RunData) -> dict[str, Any]:
    target = TARGETS[run.target]
    return {
        "target": {"name": target.name, **vars(Zones.of(target))},
        "stepCount": len(run.steps),
        "layerStates": STATES,
        "shading": {"levels": histories.SHADES, "faintestDecade": histories.FAINTEST_DECADE},
    }


def _json(value: object) -> str:
    # Escaped, no name can close the script element that holds it.
    return to_json(value, compact=True).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
