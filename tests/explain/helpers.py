import tensorflow as tf

from probe._findings.kinds import KINDS
from probe._tf.replay.explaining import explain


def errors(findings):
    assert "not-replayed" not in kinds(findings), findings
    return [finding for finding in findings if finding.severity == "error"]


def kinds(findings):
    assert all(finding.severity in KINDS[finding.kind].severities for finding in findings)
    return [finding.kind for finding in findings]


def at_first_step(case):
    return explain(case.train_step, *case.batches[0])


def at_steps(case, *numbers):
    """Train, and explain each of these steps just before it runs."""
    step, done = tf.function(case.train_step), 0
    for number in numbers:
        number %= len(case.batches)
        for batch in case.batches[done:number]:
            step(*batch)
        done = number
        yield explain(step, *case.batches[number])


def at_last_step(case):
    return next(at_steps(case, -1))
