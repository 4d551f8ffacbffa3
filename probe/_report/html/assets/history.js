// The chosen tensor's magnitudes against step.

const LIMITS = [
  [`${target.name} overflows`, target.overflow, VERMILLION, "solid"],
  ["subnormal", target.normal, ORANGE, "dash"],
  ["becomes zero", target.subnormal, VERMILLION, "dot"],
];
let shownHistory = null;

async function loadHistory(number) {
  const { low, shades, figures } = packed.histories[number];
  return { number, low, shades: await unpackBytes(shades), ...(await unpackNumbers(figures)) };
}

async function drawHistory() {
  const loaded = shownHistory?.number === state.tensor ? shownHistory : await loadHistory(state.tensor);
  if (loaded.number !== state.tensor) return;
  shownHistory = loaded;
  const { low, shades, nans, infs, overflow } = loaded;
  const [plot, bins] = [byId("history"), shades.length / columnCount - 1];

  const reach = [...(bins ? [low, low + bins] : [0]), ...(hasLimits ? [target.subnormal, target.overflow] : [])];
  const [bottom, top] = [Math.min(...reach) - 1, Math.max(...reach) + 1];
  const band = (top - bottom) / 12;
  const [zeros, ...exponents] = Array.from({ length: bins + 1 }, (_, row) => shades.subarray(row * columnCount, (row + 1) * columnCount));
  const heatmap = (rows, y0, dy) => ({ ...heatmapTrace(plot, rows), y0, dy, zmin: 1, zmax: data.shading.levels });
  const strip = (colour, isMarked) => marksTrace(plot, colour, [{ isMarked, top: top + 1.5 * band, bottom: top + 0.5 * band }]);
  const traces = [
    heatmap([zeros], bottom - band, band),
    strip(ORANGE, (column) => overflow[column]),
    strip(VERMILLION, (column) => nans[column] + infs[column]),
  ];
  if (bins) traces.push(heatmap(exponents, low + 0.5, 1));

  const { tickvals, ticktext } = powerTicks(bottom, top, 6);
  const limits = hasLimits ? LIMITS : [];
  await drawOverSteps(plot, traces, {
    xaxis: { showgrid: false },
    yaxis: {
      range: [bottom - 1.6 * band, top + 1.6 * band],
      tickvals: [bottom - band, ...tickvals, top + band],
      ticktext: ["zero", ...ticktext, "inf or NaN"],
      fixedrange: true,
      showgrid: false,
      zeroline: false,
    },
    shapes: limits.map(([, y, color, dash]) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color, dash, width: 1.3 } })),
    annotations: limits.map(([text, y]) => ({ text, y, xref: "paper", x: 1, xanchor: "right", yanchor: "top", showarrow: false, bgcolor: "#ffffffb0", borderpad: 0, font: { size: 10 } })),
  });
  showDetail();
}

function tensorLines(column) {
  const { number, size, zeros, nans, infs, overflow, underflow, subnormal, max_abs, norm, ratio } = shownHistory;
  if (!size[column]) return ["not recorded"];
  const count = (label, counts) => counts[column] && `${label} ${whole(counts[column])} (${percent(counts[column] / size[column])})`;
  const most = isOneStep(column) ? "" : "highest ";
  const lines = [
    max_abs[column] && `max |x| ${exact(max_abs[column])}`,
    norm[column] && `${most}${tensors[number].isScaled ? "unscaled " : ""}norm ${rounded(norm[column], 6)}`,
    !Number.isNaN(ratio[column]) && `${most}update/weight ${rounded(ratio[column], 6)}`,
    count("NaN", nans),
    count("inf", infs),
    count("zeros", zeros),
    count("subnormal", subnormal),
    count("predicted overflow", overflow),
    count("predicted underflow", underflow),
    counted(size[column], "value"),
  ];
  return lines.filter(Boolean);
}

function summaryOf({ dtype, isNoise, nonfinite_steps, first_nonfinite_step, harmStep }) {
  if (!dtype) return "This variable has no gradient.";
  const routine = harmStep === null ? " All were routine." : "";
  const notes = [
    nonfinite_steps && `Steps with inf or NaN: ${whole(nonfinite_steps)}, first at step ${whole(first_nonfinite_step)}.${routine}`,
    isNoise && "This gradient is far below the others. A bias whose true gradient is zero holds only rounding noise.",
  ];
  return notes.filter(Boolean).join(" ");
}

function showDetail() {
  if (shownHistory?.number !== state.tensor) return;
  let values = "Click a plot to hold a step.";
  if (state.step !== null) {
    const [step, ...rest] = columnLines(columnAt(state.step), tensorLines(columnAt(state.step)));
    values = `At ${step}: ${rest.join("; ")}.`;
  }
  byId("detail-name").textContent = tensors[state.tensor].name;
  byId("detail-note").textContent = `${values} ${summaryOf(tensors[state.tensor])}`;
}

if (columnCount && tensors.length) {
  shareStepAxis(byId("history"), {
    steps: columns.first,
    read: (step) => ({
      step: stepInColumn(step),
      lines: columnLines(columnAt(step), shownHistory ? tensorLines(columnAt(step)) : []),
    }),
  });
  const faintest = 100 * 10 ** data.shading.faintestDecade;
  showKey("history-key", [[`share of values at each magnitude, as scaled: ${faintest}% to 100%`], ["inf or NaN", VERMILLION], ["overflow predicted", ORANGE]]);
  view(["tensor", "range", "width"], drawHistory);
  view(["step"], showDetail);
}
