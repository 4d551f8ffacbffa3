import io

import numpy as np
import pytest
from matplotlib import colors, image
from matplotlib.figure import Figure

import probe
from probe._report.plots import figures
from tests.report.names import HOSTILE
from tests.synthetic import noise, write_run

pytestmark = pytest.mark.filterwarnings("error")


def pixels(figure):
    return image.imread(io.BytesIO(figure._repr_png_()))[..., :3]


def texts(figure):
    return [text.get_text().replace("\n", " ") for text in figure.axes[0].texts]


def lines(figure):
    return {line.get_label(): line for line in figure.axes[0].lines}


@pytest.fixture
def quarters(tmp_path):
    """At scale 1,024, a value in each zone. Step 1 has ten times as many zeros."""
    values = [2.0**-30, 2.0**-20, 1, 65520]
    tensors = {"act/a": lambda step: [1], "grad/w": lambda step: values + [0] * 36 * step}
    return write_run(tmp_path, tensors, steps=2, scale=1024, compute="float32")


def test_the_histogram_gives_each_zones_share(quarters):
    figure = quarters.plot_histogram(step=0)
    assert texts(figure) == [
        f"{z} 25.0%" for z in ("becomes zero", "subnormal", "normal", "overflows")
    ]
    bars = figure.axes[0].containers[0]
    assert [bar.get_center()[0] for bar in bars] == pytest.approx([-29.5, -19.5, 0.5, 15.5])
    unscaled = quarters.plot_histogram("grad/*", step=0, scaled=False)
    assert texts(unscaled) == ["becomes zero 50.0%", "subnormal 0", "normal 50.0%", "overflows 0"]
    assert "already zero 81.8%" in quarters.plot_histogram().axes[0].get_xlabel()
    assert "normal 100%" in texts(quarters.plot_histogram("act/a", scaled=False))


@pytest.mark.parametrize(("scaled", "limit", "top"), [(True, 16, 15), (False, 6, 5)])
def test_the_timeline_moves_values_and_limits_together(quarters, scaled, limit, top):
    ax = quarters.plot_timeline(scaled=scaled).axes[0]
    levels = {patch.get_label(): patch.get_data().values.tolist() for patch in ax.patches}
    assert (levels["float16 overflows"], levels["loss scale"]) == ([limit] * 2, [10] * 2)
    shown = ax.collections[0].get_array().reshape(128, 2)
    assert probe.EXPONENTS[shown.count(axis=1) > 0].max() == top


def test_one_overflow_in_100000_steps_is_drawn(long_run):
    run = probe.load(long_run)
    marks = lines(run.plot_timeline())
    for label in ("inf or NaN", "skipped step"):
        assert marks[label].get_xdata() == pytest.approx([66_666], abs=200)
    figure = run.plot_layers()
    drawn, box = pixels(figure), figure.axes[0].get_position()
    inside = drawn[: int(len(drawn) * (1 - box.y0))]
    _, across = np.nonzero(np.abs(inside - colors.to_rgb(figures.VERMILLION)).max(axis=2) < 0.02)
    assert (across.mean() / drawn.shape[1] - box.x0) / box.width == pytest.approx(0.667, abs=0.01)


def test_the_overview_marks_where_trouble_began(hostile):
    figure = probe.load(hostile).plot_layers()
    trouble = figure.axes[0].collections[1].get_array().reshape(-1, 40)
    assert np.argwhere(~trouble.mask)[0].tolist() == [0, 30]
    assert "first error, step 30" in lines(figure)


def test_names_are_drawn_as_text(hostile):
    run = probe.load(hostile)
    for figure in (run.plot_layers(), *(run.plot_histogram(name) for name in HOSTILE)):
        assert pixels(figure).std() > 0
    assert HOSTILE[2] in run.plot_timeline(HOSTILE[2]).axes[0].get_title("left")


@pytest.mark.parametrize("target", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("scaled", [True, False])
def test_other_targets_and_extreme_values(tmp_path, target, scaled):
    tensors = {"grad/w": lambda step: noise(64, 10.0 ** (20 * step - 40))}
    run = write_run(tmp_path, tensors, steps=4, scale=[0, 1e-30, 1e30, np.inf], target=target)
    for plot in (run.plot_histogram, run.plot_timeline, run.plot_layers):
        assert pixels(plot(scaled=scaled)).std() > 0


def test_drawing_on_given_axes(quarters):
    figure = Figure()
    plots = (quarters.plot_histogram, quarters.plot_timeline, quarters.plot_layers)
    for plot, ax in zip(plots, figure.subplots(3), strict=True):
        assert plot(ax=ax) is figure
        assert ax.has_data()


def test_bad_input(quarters):
    with pytest.raises(KeyError, match="did you mean 'grad/w'"):
        quarters.plot_timeline("grad/v")
    with pytest.raises(ValueError, match="step 9 was not recorded"):
        quarters.plot_histogram(step=9)
    with pytest.raises(TypeError, match="ax must be"):
        quarters.plot_layers(ax=1)
    with pytest.raises(TypeError, match="scaled must be"):
        quarters.plot_layers(scaled="no")
