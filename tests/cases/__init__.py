"""Models that fail in known ways, and models that do not. Every builder returns a `Case`.

    FAILURES[name](fixed)             failures from public bug reports
    QUESTIONS[name](variant)          users' questions; every one has "broken" and "fixed"
    healthy(architecture, policy)     ARCHITECTURES x POLICIES

`ANSWERS[name].check(findings)` asserts that the first finding gives the true cause.
Nothing here leaves the global dtype policy changed.
"""

from tests.cases.answers import ANSWERS
from tests.cases.case import Case, standard_step
from tests.cases.failures import FAILURES
from tests.cases.healthy_models import ARCHITECTURES, POLICIES, healthy
from tests.cases.questions import QUESTIONS

__all__ = [
    "ANSWERS",
    "ARCHITECTURES",
    "FAILURES",
    "POLICIES",
    "QUESTIONS",
    "Case",
    "healthy",
    "standard_step",
]
