"""The registry of kinds, and a finding's way to JSON and back."""

import json

import pytest

import probe
from probe._findings.finding import diagnosis, from_fields, to_fields
from probe._findings.kinds import GROUPS
from probe._findings.parts import Cause, Harm, Remedy, Symptom
from tests.processes import ROOT


def test_the_manual_lists_exactly_the_registered_kinds():
    lines = (ROOT / "docs" / "findings.md").read_text().partition("## Loss-scale advice")[0]
    rows = [line for line in lines.splitlines() if line.startswith("| `")]
    assert rows == [
        f"| `{kind.slug}` | {', '.join(kind.severities)} | {kind.meaning} |"
        for group in GROUPS.values()
        for kind in group
    ]


def test_a_rule_cannot_give_what_is_not_registered():
    with pytest.raises(KeyError):
        diagnosis("error", "misspelt", Cause(), "", "")
    with pytest.raises(ValueError, match="severity"):
        diagnosis("note", "broadcast", Cause(), "", "")


def test_a_finding_comes_back_from_json_whole():
    finding = diagnosis(
        "error",
        "overflow",
        Cause(variables=("a", "b"), op="Exp", replicas=(1,)),
        "Why.",
        "mend it.",
        symptom=Symptom(Harm.NON_FINITE, "Seen.", 3, None),
        remedy=Remedy(ops=("model/Exp",), loss_scale=0.5),
        step=4,
    )
    assert vars(from_fields(json.loads(json.dumps(to_fields(finding))))) == vars(finding)


def test_findings_of_earlier_and_later_versions_load():
    fields = {
        "severity": "error",
        "kind": "k",
        "where": "w",
        "message": "m",
        "fix": "f",
        "step": None,
    }
    later = {**fields, "colour": "red", "symptom": {"harm": "new"}, "remedy": {"more": 1}}
    assert from_fields(fields) == from_fields(later) == probe.Finding("error", "k", "w", "m", "f")
    assert from_fields(later).symptom is None
