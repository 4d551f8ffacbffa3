import re

import probe
from probe._cli.main import main
from probe._core.native import load_module
from probe._core.tables import share
from tests.processes import python


def test_the_demo_shows_gradients_lost_and_brought_back(tmp_path, capsys):
    assert main(["demo", "--logdir", str(tmp_path)]) == 0
    unscaled, scaled = probe.runs(tmp_path)
    lost = [run["act_grad/prediction"].underflow / 256 for run in (unscaled, scaled)]
    assert lost[0][0] < 0.1 < 0.5 < lost[0][-1]
    assert lost[1].max() < 0.05
    assert scaled.loss[-1] < unscaled.loss[-1]
    assert share(lost[0][-1], 1) in capsys.readouterr().out


def test_the_doctor_names_the_routes_and_the_instruction_set(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"CPU route, eager and graph +custom op", text)
    assert re.search(r"CPU route, jit_compile +XLA custom call", text)
    assert re.search(f"instruction set +{load_module('_core').active_instruction_set()}", text)


def test_without_tensorflow_the_remedy_is_given():
    code = "import sys; sys.modules['tensorflow'] = None; from probe._cli.main import main; "
    done = python("-c", code + "main(['doctor']); import probe; probe.explain", check=False)
    assert "pip install tensorflow" in done.stdout
    assert "probe.explain needs TensorFlow" in done.stderr
