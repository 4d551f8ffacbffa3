// Loss, gradient norm, loss scale and skipped steps.

const MOST_DOTS = 150;
const LOG_SPREAD = 100;

// Logarithmic where a linear axis would flatten most of the curve.
function valueAxis(values) {
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0]));
  const type = low > 0 && high > LOG_SPREAD * low ? "log" : "linear";
  return { type, nticks: 4, exponentformat: "e", showticklabels: finite.length > 0 };
}

function drawCurves() {
  const start = lastUpTo(curves.step, state.range[0]);
  const shown = (values) => Array.from(values.subarray(start, lastUpTo(curves.step, state.range[1]) + 2));
  const [x, loss, norm, bits] = [shown(curves.step), shown(curves.loss), shown(curves.norm), shown(curves.scale).map(Math.log2)];
  const [skipped, nonfinite, hasLoss] = [curves.skipped, curves.nonfinite, curves.hasLoss].map(shown);

  // A value between two gaps has no line to show it.
  function line(y, shape = "linear") {
    const dots = y.map((_, at) => (x.length <= MOST_DOTS || ![y[at - 1], y[at + 1]].some(Number.isFinite) ? at : -1)).filter((at) => at >= 0);
    return [
      { x, y: y.map((value) => (Number.isFinite(value) ? value : null)), mode: "lines", line: { color: BLUE, width: 1.3, shape } },
      { x: dots.map((at) => x[at]), y: dots.map((at) => y[at]), mode: "markers", marker: { color: BLUE, size: 4 } },
    ];
  }
  function ticks(colour, isMarked) {
    const marked = x.filter((_, at) => isMarked(at));
    return [{ x: marked.flatMap((step) => [step, step, null]), y: marked.flatMap(() => [0, 1, null]), mode: "lines", line: { color: colour, width: 3 } }];
  }

  const known = bits.filter(Number.isFinite);
  const [low, high] = known.length ? [Math.min(...known) - 1, Math.max(...known) + 1] : [-1, 1];
  const strip = { range: [0, 1], showticklabels: false, showgrid: false };
  const panels = [
    { label: "loss", height: 5, traces: line(loss), axis: valueAxis(loss), isKnown: curves.hasLoss.includes(1) },
    { label: "gradient<br>norm", height: 4, traces: line(norm), axis: valueAxis(norm), isKnown: curves.norm.some(Number.isFinite) },
    { label: "loss scale", height: 3, traces: line(bits, "hv"), axis: { range: [low, high], ...powerTicks(low, high, 3) } },
    { label: "skipped steps", height: 0.6, traces: ticks(INK, (at) => skipped[at]), axis: strip },
    { label: "inf or NaN", height: 0.6, traces: ticks(VERMILLION, (at) => nonfinite[at] || (hasLoss[at] && !Number.isFinite(loss[at]))), axis: strip },
  ];
  return drawPanels(byId("curves"), panels);
}

function drawPanels(plot, panels) {
  const gap = 0.5;
  const total = sum(panels.map(({ height }) => height + gap)) - gap;
  const layout = { annotations: [], shapes: [], xaxis: { anchor: `y${panels.length}` } };
  const traces = [];
  let top = 1;
  panels.forEach(({ label, height, traces: own, axis, isKnown = true }, at) => {
    const [number, bottom] = [at ? at + 1 : "", Math.max(top - height / total, 0)];
    const place = { xref: "paper", yref: "paper", y: (top + bottom) / 2, yanchor: "middle", showarrow: false };
    layout[`yaxis${number}`] = { domain: [bottom, top], fixedrange: true, zeroline: false, gridcolor: "#e6e6e6", ...axis };
    layout.shapes.push({ type: "rect", xref: "paper", yref: "paper", x0: 0, x1: 1, y0: bottom, y1: top, layer: "below", fillcolor: "#0000000a", line: { width: 0 } });
    const shift = isNarrow() ? margins().l : 150;
    layout.annotations.push({ ...place, text: `<b>${label}</b>`, x: 0, xanchor: "left", xshift: -shift, align: "left" });
    if (!isKnown) layout.annotations.push({ ...place, text: "none recorded", x: 0.5 });
    traces.push(...own.map((trace) => ({ ...trace, yaxis: `y${number}` })));
    top = bottom - gap / total;
  });
  return drawOverSteps(plot, traces, layout);
}

if (columnCount) {
  shareStepAxis(byId("curves"), {
    steps: curves.step,
    read: (step) => ({ step: curves.step[pointNear(step)], lines: pointLines(pointNear(step)) }),
  });
  view(["range", "width"], drawCurves);
}
