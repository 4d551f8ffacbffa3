import tensorflow as tf

from probe._explain import explain
from probe._findings.kinds import KINDS


def errors(findings):
    assert "not-replayed" not in kinds(findings), findings
    return [finding for finding in findings if finding.severity == "error"]


def kinds(findings):
    assert all(finding.severity in KINDS[finding.kind].severities for finding in findings)
    return [finding.kind for finding in findings]


def at_first_step(case):
    return explain(case.train_step, *case.batches[0])


def at_last_step(case):
    step = tf.function(case.train_step)
    for batch in case.batches[:-1]:
        step(*batch)
    return explain(step, *case.batches[-1])
