// Loss, gradient norm, loss scale and skipped steps.

const [MOST_DOTS, LOG_SPREAD] = [150, 100];

// The points in view, and one past each end, as indices.
function pointsShown() {
  const start = lastUpTo(curves.step, state.range[0]);
  const stop = Math.min(lastUpTo(curves.step, state.range[1]) + 2, curves.step.length);
  return Array.from({ length: stop - start }, (_, at) => start + at);
}

function extent(values) {
  const finite = values.filter(Number.isFinite);
  return finite.length ? [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b))) : null;
}

function addCurve(id, values, { isExponent = false } = {}) {
  const [least, most] = extent(values) ?? [];
  if (least === undefined) return byId(id).append(element("em", "no finite value was recorded"));
  // Logarithmic where a linear axis would flatten most of the curve.
  const isLog = !isExponent && least > 0 && most > LOG_SPREAD * least;
  const plot = makeStepPlot(byId(id), { x_axis_type: null, y_axis_type: isLog ? "log" : "linear", background_fill_color: "#f5f5f5" });
  plot.yaxes[0].ticker.desired_num_ticks = 3;
  if (!isLog) plot.yaxes[0].formatter = new Bokeh.PrintfTickFormatter({ format: "%.4g" });
  const setLine = addGlyph(plot, isExponent ? "step" : "line", ["x", "y"], { line_color: BLUE, ...(isExponent && { mode: "after" }) });
  const setDots = addGlyph(plot, "scatter", ["x", "y"], { color: BLUE, size: 3 });
  const pointsAt = (points) => ({ x: points.map((at) => curves.step[at]), y: points.map((at) => values[at]) });

  view(["range"], () => {
    const points = pointsShown();
    // A value between two gaps has no line to show it.
    const isAlone = (at) => !Number.isFinite(values[at - 1]) && !Number.isFinite(values[at + 1]);
    setLine(pointsAt(points));
    setDots(pointsAt(points.length <= MOST_DOTS ? points : points.filter(isAlone)));
    const [low, high] = (extent(points.map((at) => values[at])) ?? [least, most]).map(isLog ? Math.log : Number);
    const pad = Math.max((high - low) / 8 || Math.abs(high) / 8 || 1, isExponent ? 1.4 : 0);
    setRange(plot.y_range, [low - pad, high + pad].map(isLog ? Math.exp : Number));
    if (isExponent) setTicks(plot.yaxes, powerLabels(low - pad / 2, high + pad / 2, 3));
  });
}

function addTroubleStrips() {
  const plot = makeStepPlot(byId("troubles"), { y_axis_type: null, y_range: [0, 2], background_fill_color: "#f5f5f5" });
  const setBoxes = addBoxes(plot);
  const { step, loss, hasLoss, skipped, nonfinite, routine } = curves;
  view(["range", "width"], () => {
    const half = Math.max(stride, 3 * stepsPerPixel()) / 2;
    const strip = (row, color, isMarked) =>
      pointsShown().filter(isMarked).map((at) => ({ left: step[at] - half, right: step[at] + half, bottom: row + 0.15, top: row + 0.85, color }));
    const isSpoilt = (at) => (nonfinite[at] && !routine[at]) || (hasLoss[at] && !Number.isFinite(loss[at]));
    setBoxes([...strip(1, INK, (at) => skipped[at]), ...strip(0, GREY, (at) => routine[at]), ...strip(0, VERMILLION, isSpoilt)]);
  });
}

if (columnCount) {
  addCurve("loss", curves.loss);
  addCurve("gradient-norm", curves.norm);
  addCurve("scale-curve", curves.scale.map(Math.log2), { isExponent: true });
  addTroubleStrips();
  const routineNote = `${counted(data.routineSkips, "routine skip")}: a loss scaler finds its level by overflowing now and then`;
  if (data.routineSkips) showKey("curves-key", [[routineNote, GREY]]);
  shareStepAxis(byId("curves"), {
    steps: curves.step,
    read: (step) => ({ step: curves.step[pointNear(step)], lines: pointLines(pointNear(step)) }),
  });
}
