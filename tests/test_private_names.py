"""Every private name of a framework is declared and is there, and none is needed to train."""

import ast
import re
import warnings

import keras
import pytest
import tensorflow as tf

import probe
from probe._cli.main import main
from probe._core import private, warn
from probe._tf.private import names
from tests.processes import ROOT, python
from tests.training import data, small_model, weight_bytes

FEATURES = [feature for framework in private.TABLES for feature in private.features_of(framework)]
DECLARED = {name.replace("()", "") for feature in FEATURES for name in feature.names}
SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "probe").rglob("*.py")}
PRIVATE_MODULE = re.compile(r"tensorflow\.|(tf_)?keras\.src|jax(lib)?\.(.*\.)?_")
PYTHONS = {"_make", "_fields", "_replace", "_asdict", "_getframe", "_current_frames", "_exit"}
PYTHONS |= {"_args_from_interpreter_flags"}


def nodes(kind):
    return [(p, n) for p, tree in SOURCES.items() for n in ast.walk(tree) if isinstance(n, kind)]


def strings_given_to(*functions):
    for path, call in nodes(ast.Call):
        if ast.unparse(call.func).rpartition(".")[2] in functions:
            given = (each.value for each in call.args if isinstance(each, ast.Constant))
            yield from ((path, text) for text in given if isinstance(text, str))


def test_all_are_there():
    assert [name for feature in FEATURES for name in feature.missing()] == []


def test_no_private_module_is_imported_outright():
    imports = [f"{n.module}.{alias.name}" for _, n in nodes(ast.ImportFrom) for alias in n.names]
    imports += [alias.name for _, node in nodes(ast.Import) for alias in node.names]
    assert [name for name in imports if PRIVATE_MODULE.match(name)] == []


def test_what_is_used_of_a_private_module_is_declared():
    used = set()
    for path, assignment in nodes(ast.Assign):
        if found := re.fullmatch(r"(\w+) = imported\('(.+)'\)", ast.unparse(assignment)):
            members = (n for n in ast.walk(SOURCES[path]) if isinstance(n, ast.Attribute))
            used |= {f"{found[2]}.{n.attr}" for n in members if ast.unparse(n.value) == found[1]}
            used.add(found[2])
    assert len(used) > 24
    is_declared = lambda name: any(f"{each}.".startswith(f"{name}.") for each in DECLARED)  # noqa: E731
    assert sorted(name for name in used if not is_declared(name)) == []


def test_every_private_attribute_is_declared():
    attributes = nodes(ast.Attribute)
    is_own = lambda node: ast.unparse(node.value) in ("self", "cls", "super()")  # noqa: E731
    used = [(path, node.attr) for path, node in attributes if not is_own(node)]
    used += strings_given_to("getattr", "hasattr", "setattr", "replace", "add", "_hook")
    known = PYTHONS | {part for name in DECLARED for part in name.split(".")}
    # Outside the files that deal with a framework's internals, probe's objects know each other.
    own = {node.attr for _, node in attributes if is_own(node)}
    own |= {node.name for _, node in nodes(ast.FunctionDef)}
    undeclared = {
        f"{path.name}: {name}"
        for path, name in used
        if re.fullmatch(r"_[a-z]\w*", name) and "probe" not in name and name not in known
        if "private" in str(path.relative_to(ROOT)) or name not in own
    }
    assert sorted(undeclared) == []


def test_a_name_that_is_gone_is_noticed():
    owners = {
        "tensorflow.python.eager.record": "stop_recording stop_recording_2",
        "tensorflow.python.eager.record_2": "stop_recording",
        "keras.optimizers.Optimizer()": "_trainable_variables _trainable_variables_2",
        "not_imported": "name_2",
    }
    feature = private.Feature("work", owners)
    assert feature.missing() == [feature.names[i] for i in (4, 1, 2)]


@pytest.fixture
def take_away(monkeypatch):
    monkeypatch.setattr(warn, "_in_process", warn.WarnOnce())
    return lambda feature: monkeypatch.setattr(feature, "missing", lambda: feature.names[:1])


def fit(*callbacks):
    model = small_model(policy="float32")
    model.compile("sgd", "mse")
    model.fit(*data(), batch_size=16, shuffle=False, verbose=0, callbacks=list(callbacks))
    return weight_bytes(model)


@pytest.fixture(scope="module")
def unwatched():
    return fit()


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.action[:30])
def test_one_that_is_missing_costs_only_its_feature(feature, take_away, unwatched):
    take_away(feature)
    explains = feature in (names.REPLAY, names.CATCHING)
    callback = probe.Callback(activations=True, weights=True, explain=explains)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fit(callback) == unwatched
    said = [str(each.message) for each in caught if str(each.message).startswith("probe")]
    lost = {
        names.TAPS: {"act"},
        names.WEIGHTS: {"weight"},
    }.get(feature, set())
    roles = {name.partition("/")[0] for name in callback.history().names}
    assert {"grad", "act", "weight"} - roles == lost
    assert len(said) in ((1,) if lost or explains else (0, 1))
    assert all(feature.names[0] in message for message in said)


def test_a_call_that_needs_it_says_so_and_so_does_the_doctor(take_away, capsys):
    take_away(names.REPLAY)
    name = names.REPLAY.names[0]
    with pytest.raises(RuntimeError, match=f"cannot replay a step: .* lacks {re.escape(name)}"):
        probe.explain(lambda: tf.ones(1))
    main(["doctor"])
    text = capsys.readouterr().out
    assert f"cannot replay a step: {name} is missing" in text
    assert re.search(f"private names, {keras.__name__} +all are there", text)


MOVED = """
import importlib, pkgutil, sys, keras, tensorflow as tf
for path in sys.argv[1:]:
    parent, _, name = path.rpartition(".")
    vars(importlib.import_module(parent)).pop(name, None)
    sys.modules[path] = None
import probe, probe._tf
for module in pkgutil.walk_packages(probe._tf.__path__, "probe._tf."):
    importlib.import_module(module.name)
probe.explain, probe.plan, probe.LossScaleOptimizer
with probe.Probe(activations=True, weights=True) as watcher:
    watcher.record([tf.ones(3)])
print(watcher.history()["grad/0"].size)
"""


def test_modules_may_move():
    paths = {path for _, path in strings_given_to("imported") if path.startswith("tensorflow.")}
    needed = ("__internal__", "pywrap_tfe", "constant_op")  # TensorFlow's own ops import these late
    moved = [path for path in paths if not any(name in path for name in needed)]
    assert python("-c", MOVED, *moved).stdout.strip() == "[3]"


def test_no_fault_of_our_own_is_swallowed_here():
    with pytest.raises(ZeroDivisionError), warn.WarnOnce().on_failure("divide"):
        raise ZeroDivisionError
