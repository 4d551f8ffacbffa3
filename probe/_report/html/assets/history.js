// The chosen tensor's magnitudes against step.

const LIMITS = [
  [`${target.name} overflows`, target.overflow, VERMILLION, "solid"],
  ["subnormal", target.normal, ORANGE, "dashed"],
  ["becomes zero", target.subnormal, VERMILLION, "dotted"],
];
let shownHistory = null;

async function loadHistory(number) {
  const { low, shades, figures } = packed.histories[number];
  return { number, low, shades: await unpackBytes(shades), ...(await unpackNumbers(figures)) };
}

function addHistory() {
  const plot = makeStepPlot(byId("history"));
  const [setShades, setMarks] = [addShades(plot, 1, data.shading.levels), addBoxes(plot)];
  const labels = (hasLimits ? LIMITS : []).map(([text, y, line_color, line_dash]) => {
    plot.add_layout(new Bokeh.Span({ location: y, dimension: "width", line_color, line_dash, line_width: 1.3 }));
    const label = byId("history").appendChild(element("span", text));
    label.className = y === target.normal ? "limit subnormal" : "limit";
    return [label, y];
  });

  view(["tensor", "range", "width"], async () => {
    const loaded = shownHistory?.number === state.tensor ? shownHistory : await loadHistory(state.tensor);
    if (loaded.number !== state.tensor) return;
    shownHistory = loaded;
    const { low, shades, nans, infs, overflow } = loaded;
    const rowAt = (_, row) => shades.subarray(row * columnCount, (row + 1) * columnCount);
    const [zeros, ...bins] = Array.from({ length: shades.length / columnCount }, rowAt);
    const reach = [...(bins.length ? [low, low + bins.length] : [0]), ...(hasLimits ? [target.subnormal, target.overflow] : [])];
    const [bottom, top] = [Math.min(...reach) - 1, Math.max(...reach) + 1];
    const band = (top - bottom) / 12;
    const strip = (color, isMarked) => marksOf(isMarked, { top: top + 1.5 * band, bottom: top + 0.5 * band, color });

    const [start, end] = [bottom - 1.6 * band, top + 1.6 * band];
    setRange(plot.y_range, [start, end]);
    for (const [label, y] of labels) label.style.top = `calc((100% - ${AXIS_PIXELS}px) * ${(end - y) / (end - start)})`;
    setTicks(plot.yaxes, [[bottom - band, "zero"], ...powerLabels(bottom, top, 6), [top + band, "inf or NaN"]]);
    setShades([gridOf([zeros], bottom - 1.5 * band, band), ...(bins.length ? [gridOf(bins, low, bins.length)] : [])]);
    setMarks([...strip(ORANGE, (column) => overflow[column]), ...strip(VERMILLION, (column) => nans[column] + infs[column])]);
    showDetail();
  });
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
  const notes = [
    harmStep !== null && `First inf or NaN: step ${whole(harmStep)}.`,
    first_nonfinite_step !== harmStep && `${harmStep === null ? "Only" : "Before that, only"} routine inf or NaN, from step ${whole(first_nonfinite_step)}.`,
    nonfinite_steps && `Steps with any: ${whole(nonfinite_steps)}.`,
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

async function goToTensor(tensor) {
  await update({ tensor });
  byId("detail").scrollIntoView({ block: "nearest" });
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
  addHistory();
  view(["step"], showDetail);
}
