"""Put a diagnosis into words."""

from __future__ import annotations

import re
import string
from pathlib import Path
from typing import Any

import numpy as np

from probe._core.formats import Format
from probe._core.text import counted, listing, number
from probe._explain.engine.measures import LOSS, Quantity
from probe._explain.evidence.examination import Examination
from probe._explain.mend.remedies import Fix
from probe._explain.program.graph import Node, Value
from probe._explain.program.step import Step, Variable
from probe._explain.rules.diagnosis import Diagnosis
from probe._explain.rules.precedence import apply_rules
from probe._explain.wording.phrase import Phrase, read_phrases
from probe._explain.wording.places import locate, made_by, op_name
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Symptom

TRIED, UNTRIED = "(tried on this step, and it works)", "(not tried)"
_NAMES_SHOWN = 6


def findings_of(exam: Examination) -> list[Finding]:
    return list(map(Writer(exam.step).finding, apply_rules(exam)))


def percent(fraction: float) -> str:
    return f"{100 * fraction:,.0f}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def name_of(quantity: Quantity) -> str:
    return f"the {quantity.kind} of {quantity.name}" if quantity.name else f"the {quantity.kind}"


class Writer(string.Formatter):
    """Beside Python's own, a phrase may give a fact one of these formats:

    `n` a number, `%` a share, `after` a phrase after a space, `line` an op with its line, `count`
    how many values a mask marks, `samples` that and the first sample, `list` some of a list, `all`
    the whole, `run` the whole with no commas, `#noun` a count of that noun, and `~noun` the noun
    for a list.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._phrases = {
            **read_phrases(*Path(__file__).parent.glob("*.ini")),
            **step.framework.phrases,
        }

    def finding(self, found: Diagnosis) -> Finding:
        seen, fix = found.seen, found.fix
        why = sentences(*map(self._sentence, [seen.measured if seen else None, *found.why]))
        is_marked = found.severity != "note" and found.kind != "not-replayed"
        return diagnosis(
            found.severity,
            found.kind,
            self._cause(found),
            why,
            self._fix(fix, is_marked),
            symptom=Symptom(seen.harm, self._sentence(seen.opening)) if seen else None,
            remedy=fix.remedy,
            verified=fix.is_verified,
        )

    def format_field(self, fact: Any, spec: str) -> str:
        match fact:
            case None:
                return ""
            case Phrase(key, facts):
                return " " * (spec == "after") + self.format(self._phrases[key], **facts)
            case Quantity():
                return "the output" if fact == LOSS and not self._step.is_scored else name_of(fact)
            case Node():
                line = (
                    re.search(r":(\d+)", self._step.framework.line_of(fact.forward))
                    if spec
                    else None
                )
                return f"{op_name(fact)} at line {line[1]}" if line else op_name(fact)
            case Value():
                return made_by(self._step, fact)
            case Variable() | Format():
                return fact.name
            case np.ndarray() | np.bool_() if spec in ("count", "samples"):
                told = f"{np.count_nonzero(fact):,} of {counted(fact.size, 'value')}"
                is_batch = spec == "samples" and fact.shape[:1] == (self._step.samples,)
                return f"{told}, first in sample {np.argwhere(fact)[0][0]:,}" if is_batch else told
            case list() | tuple() if spec in ("list", "all", "run"):
                items = [self.format_field(item, "") for item in fact]
                return listing(
                    items, _NAMES_SHOWN if spec == "list" else len(items), ", " * (spec != "run")
                )
        if spec.startswith("#"):
            return counted(fact, spec[1:])
        if spec.startswith("~"):
            return spec[1:] + "s" * (len(fact) > 1)
        return {"n": number, "%": percent}[spec](fact) if spec in ("n", "%") else format(fact, spec)

    def _sentence(self, phrase: Phrase | None) -> str:
        text = self.format_field(phrase, "")
        is_ours = phrase and not self._phrases[phrase.key].startswith("{variable")
        return text[:1].upper() + text[1:] if is_ours and not text.startswith("probe.") else text

    def _cause(self, found: Diagnosis) -> Cause:
        cause = locate(self._step, found.at) if isinstance(found.at, Node) else found.at
        then = [self.format_field(found.then, "")]
        for verb, node in (("breaks", found.broken), ("then", found.magnified_by)):
            if node:
                at = locate(self._step, node)
                layer, line = (
                    at.layer * (at.layer != cause.layer),
                    at.line * (at.line != cause.line),
                )
                then.insert(0, f"{verb} {Cause(op=at.op, layer=layer, line=line)}")
        variables = found.variables or cause.variables
        return cause._replace(
            input=found.input, variables=variables, then="; ".join(filter(None, then))
        )

    def _fix(self, fix: Fix, is_marked: bool) -> str:
        """Every fix for a fault says whether it was tried."""
        change, other_way, lack = (
            self.format_field(x, "") for x in (fix.change, fix.other_way, fix.lack)
        )
        if fix.is_verified:
            text = f"{change} {TRIED}{other_way}."
        elif lack:
            text = f"{change}, and then explain the step again {UNTRIED}{other_way}."
            text += f" That alone was tried, and is not enough: {lack}."
        else:
            text = change and f"{change}{f' {UNTRIED}' * is_marked}."
        return sentences(text, *map(self._sentence, fix.remarks))
