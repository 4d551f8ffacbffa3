"""A log folder's runs as jobs: the parts of one training, and the trainings of one job."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from probe._analysis.findings import find
from probe._analysis.matching import by_name, unnumbered
from probe._core.roles import Role, role_of
from probe._findings.finding import Finding, to_fields
from probe._storage.reader import read_streams
from probe._storage.run_data import RunData
from probe._storage.stream import Stream

_STRANGERS = 16  # runs of other jobs that may lie between two of one job's


class Training(NamedTuple):
    """One optimizer's steps, over all the times that its job was started. The newest is first."""

    streams: list[Stream]
    folders: list[Path]


class Folder:
    """Its runs are read only as they are needed."""

    def __init__(self, runs: Sequence[Path]) -> None:
        self.runs = list(runs)
        self._read: dict[int, RunData] = {}

    def run(self, index: int) -> RunData:
        if index not in self._read:
            self._read[index] = RunData(read_streams(self.runs[index]))
        return self._read[index]

    def if_readable(self, index: int) -> RunData | None:
        try:
            return self.run(index)
        except (OSError, ValueError):
            return None

    def newest_job(self) -> list[int]:
        """The last part of each of its trainings, oldest first."""
        last = len(self.runs) - 1
        job, found, parts = self.run(last).job, list[int](), set[Path]()
        for index in range(last, -1, -1) if job else [last]:
            run = self.if_readable(index)
            if found and found[-1] - index > _STRANGERS:
                break
            if run and run.job == job and self.runs[index] not in parts:
                found.append(index)
                parts.update(self.runs[each] for each in self._parts(index))
        return found[::-1]

    def training(self, index: int) -> Training:
        newest, *earlier = parts = self._parts(index % len(self.runs))
        run = self.run(newest)
        streams, until = list(run.streams), run.first_step
        for part in map(self.run, earlier):
            streams += _cut(part, until, _names_in(run, part))
            until = min(until, part.first_step)
        return Training(streams, [self.runs[part] for part in parts])

    def _parts(self, index: int) -> list[int]:
        parts = [index]
        while self.run(parts[-1]).first_step > 0:
            if (earlier := self._resumed_by(parts[-1])) is None:
                break
            parts.append(earlier)
        return parts

    def _resumed_by(self, index: int) -> int | None:
        """The latest earlier run of the same model. Twins are told apart by name, or by order."""
        run = self.run(index)
        alike: list[int] = []
        for other in range(index - 1, -1, -1):
            earlier = self.if_readable(other)
            if earlier is None or not len(earlier.steps) or _shape(earlier) != _shape(run):
                continue
            if earlier.label == run.label:
                return other
            if unnumbered(earlier.label) == unnumbered(run.label) or not earlier.job:
                alike.append(other)
        outside = [other for other in alike if self.run(other).job != run.job]
        if not outside:
            return None
        twins = [other for other in outside if self.run(other).job == self.run(outside[0]).job]
        older_twins = len(alike) - len(outside)
        return twins[max(len(twins) - 1 - older_twins, 0)] if self.run(twins[0]).job else twins[0]


def _shape(run: RunData) -> list[str]:
    return sorted(unnumbered(name) for name in run.names if role_of(name) is Role.GRADIENT)


def _names_in(run: RunData, part: RunData) -> dict[str, str]:
    """For the part's tensors. A model that is built again in one process gets other numbers."""
    names: dict[str, str] = {}
    for role in Role:
        names |= by_name(*([n for n in each.names if role_of(n) is role] for each in (part, run)))
    return names


def _cut(part: RunData, until: int, names: dict[str, str]) -> list[Stream]:
    abandoned = [
        to_fields(_abandoned(finding, until))
        for finding in (find(part, is_final=False) if _may_hide_an_error(part, until) else ())
        if finding.severity == "error" and _is_abandoned(finding, until) and not _is_stop(finding)
    ]
    kept = [f for f in part.saved_findings() if not (_is_abandoned(f, until) or _is_stop(f))]
    return [
        dataclasses.replace(
            stream,
            series={
                n: (names.get(name, name), dtype) for n, (name, dtype) in stream.series.items()
            },
            findings=[*map(to_fields, kept), *abandoned],
            until=until,
            is_unfinished=False,
        )
        for stream in part.streams
    ]


def _may_hide_an_error(part: RunData, until: int) -> bool:
    return part.steps[-1] >= until or bool(part.saved_findings())


def _is_abandoned(finding: Finding, until: int) -> bool:
    return finding.step is not None and finding.step >= until


def _is_stop(finding: Finding) -> bool:
    """Being resumed mends that. What a replay found to be its cause is still told."""
    return finding.kind == "crashed"


def _abandoned(finding: Finding, until: int) -> Finding:
    opening = f"In steps that were abandoned when the job was resumed from step {until:,}:"
    message = f"{opening} {finding.message}"
    return dataclasses.replace(finding, kind="abandoned-error", message=message, symptom=None)
