// What the plots over steps share: margins, zoom, the pointer and the keys.

const [BLUE, ORANGE, VERMILLION, INK] = ["#0072b2", "#e69f00", "#d55e00", "#1a1a1a"];
const BLUES = [[0, "#d6e6f4"], [0.5, "#549ecd"], [1, "#08306b"]];
const PLOT_CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false, typesetMath: false };
const [FEWEST_STEPS_SHOWN, CELL_PIXELS, LEAST_MARK_PIXELS] = [4, 3, 5];
const stepPlots = [];

const isNarrow = () => innerWidth <= 700;
const margins = () => ({ l: isNarrow() ? 116 : 250, r: 8, t: 4, b: 24 });
const plotWidth = (plot) => plot.clientWidth - margins().l - margins().r;
const stepsPerPixel = (plot) => (state.range[1] - state.range[0]) / plotWidth(plot);
const pixelOf = (plot, step) => margins().l + (step - state.range[0]) / stepsPerPixel(plot);

function baseLayout(plot) {
  return {
    width: plot.clientWidth,
    height: plot.clientHeight,
    font: { family: "system-ui, sans-serif", size: 11, color: INK },
    showlegend: false,
    hovermode: false,
  };
}

function drawOverSteps(plot, traces, layout) {
  const span = state.range[1] - state.range[0];
  const xaxis = { range: [...state.range], tickformat: ",d", ticks: "outside", ticklen: 3, zeroline: false, showline: true };
  Object.assign(xaxis, span < 20 ? { dtick: Math.ceil(span / 6) } : { nticks: isNarrow() ? 4 : 12 }, layout.xaxis);
  // On a touch screen, a drag scrolls the page.
  const dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
  const drawn = Plotly.react(plot, traces, { ...baseLayout(plot), margin: margins(), dragmode, ...layout, xaxis }, PLOT_CONFIG);
  plot.removeAllListeners("plotly_relayout");
  plot.on("plotly_relayout", () => update({ range: rangeWithin(...plot.layout.xaxis.range) }));
  plot.removeAllListeners("plotly_doubleclick");
  plot.on("plotly_doubleclick", () => update({ range: wholeRun }));
  return drawn;
}

// Ticks at powers of two, for an axis of exponents.
function powerTicks(low, high, most) {
  const gap = [1, 2, 5, 10, 20, 50, 100, 500].find((n) => (high - low) / n <= most) ?? 1000;
  const tickvals = [];
  for (let at = Math.ceil(low / gap) * gap; at <= high; at += gap) tickvals.push(at);
  return { tickvals, ticktext: tickvals.map((at) => `2<sup>${at}</sup>`) };
}

// `rows` have a value for each column, and 0 for none. They are put on an even grid of at most one
// cell to CELL_PIXELS, which Plotly draws several times faster. A cell shows its highest column.
function heatmapTrace(plot, rows, shade = (value) => value) {
  const width = stride * Math.ceil((CELL_PIXELS * stepsPerPixel(plot)) / stride);
  const left = wholeRun[0] + width * Math.floor((state.range[0] - wholeRun[0]) / width);
  const spans = Array.from({ length: Math.ceil((state.range[1] - left) / width) }, (_, cell) => {
    const from = left + cell * width;
    return [columnAt(from + stride / 2), columnAt(from + width - stride / 2)];
  });
  const z = rows.map((values) =>
    spans.map(([first, last]) => {
      let most = 0;
      for (let column = first; column <= last; column++) most = Math.max(most, values[column]);
      return most ? shade(most) : null;
    }),
  );
  return { type: "heatmap", x0: left + width / 2, dx: width, z, colorscale: BLUES, showscale: false };
}

// Filled boxes over the marked columns. Each is wide enough to be seen, however long the run.
function marksTrace(plot, colour, rows) {
  const [start, stop] = [columnAt(state.range[0]), columnAt(state.range[1]) + 1];
  const [x, y] = [[], []];
  for (const { isMarked, top, bottom } of rows) {
    for (let column = start; column < stop; column++) {
      if (!isMarked(column)) continue;
      const first = column;
      while (column + 1 < stop && isMarked(column + 1)) column++;
      const [from, to] = [columnEdges[first], columnEdges[column + 1]];
      const pad = Math.max(LEAST_MARK_PIXELS * stepsPerPixel(plot) - (to - from), 0) / 2;
      x.push(from - pad, to + pad, to + pad, from - pad, from - pad, null);
      y.push(top, top, bottom, bottom, top, null);
    }
  }
  return { x, y, mode: "lines", fill: "toself", fillcolor: colour, line: { width: 0, simplify: false } };
}

function showKey(id, entries) {
  const spans = entries.map(([label, colour]) => {
    const swatch = element("i");
    swatch.style.background = colour ?? `linear-gradient(to right, ${BLUES.map(([, blue]) => blue)})`;
    swatch.className = colour ? "" : "ramp";
    const span = element("span", label);
    span.prepend(swatch);
    return span;
  });
  byId(id).replaceChildren(...spans);
}

function rangeWithin(from, to) {
  const [first, last] = wholeRun;
  const span = Math.min(Math.max(to - from, FEWEST_STEPS_SHOWN * stride), last - first);
  const start = clamp((from + to - span) / 2, first, last - span);
  return [start, start + span];
}

const isInView = (step) => step !== null && state.range[0] <= step && step <= state.range[1];

function rangeAround(step, span = state.range[1] - state.range[0]) {
  return rangeWithin(step - span / 2, step + span / 2);
}

function zoomBy(factor) {
  const [from, to] = state.range;
  update({ range: rangeAround(isInView(state.step) ? state.step : (from + to) / 2, (to - from) * factor) });
}

function placeRules(kind, step) {
  for (const { plot, rules } of stepPlots) {
    rules[kind].hidden = !isInView(step);
    rules[kind].style.left = `${pixelOf(plot, step)}px`;
  }
}

function stopPointing() {
  hideTooltip();
  placeRules("pointed", null);
}

// `steps` are those that the arrow keys visit. `read(step, down)` gives the tooltip's lines and the
// step that they are of; `down` is from 0 at the plot's top to 1, or null for the keyboard.
// `choose(down, column)` gives what a click changes besides the step.
function shareStepAxis(plot, { steps, read, choose = () => ({}) }) {
  const rules = { pointed: element("div"), held: element("div") };
  for (const [kind, rule] of Object.entries(rules)) Object.assign(rule, { className: `rule ${kind}`, hidden: true });
  plot.append(...Object.values(rules));
  stepPlots.push({ plot, rules });

  function pointAt({ clientX, clientY }) {
    const [box, { l, t, b }] = [plot.getBoundingClientRect(), margins()];
    const step = state.range[0] + (clientX - box.left - l) * stepsPerPixel(plot);
    if (!isInView(step)) return stopPointing();
    const down = clamp((clientY - box.top - t) / (box.height - t - b), 0, 0.9999);
    const found = read(step, down);
    showTooltip(found.lines, clientX, clientY);
    placeRules("pointed", found.step);
    return { step: found.step, ...choose(down, columnAt(step)) };
  }

  function moveTo(at) {
    const step = steps[clamp(at, 0, steps.length - 1)];
    update({ step, range: isInView(step) ? state.range : rangeAround(step) });
    const box = plot.getBoundingClientRect();
    showTooltip(read(step, null).lines, box.left + pixelOf(plot, step), box.top);
  }

  plot.addEventListener("pointermove", pointAt);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || stopPointing());
  plot.addEventListener("blur", stopPointing);
  plot.addEventListener("click", (event) => update(pointAt(event) ?? {}));
  plot.addEventListener("keydown", (event) => {
    const [at, leap] = [lastUpTo(steps, state.step ?? state.range[0]), event.shiftKey ? 10 : 1];
    const actions = {
      ArrowLeft: () => moveTo(at - leap),
      ArrowRight: () => moveTo(state.step === null ? at : at + leap),
      Home: () => moveTo(0),
      End: () => moveTo(Infinity),
      "+": () => zoomBy(1 / 2),
      "=": () => zoomBy(1 / 2),
      "-": () => zoomBy(2),
      0: () => update({ range: wholeRun }),
      Escape: stopPointing,
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  });
}

// The step that a pointer at `step` stands for, in a plot of columns.
function stepInColumn(step) {
  const column = columnAt(step);
  return clamp(Math.round(step), columns.first[column], columns.last[column]);
}

byId("zoom-in").addEventListener("click", () => zoomBy(1 / 2));
byId("zoom-out").addEventListener("click", () => zoomBy(2));
byId("zoom-reset").addEventListener("click", () => update({ range: wholeRun }));
addEventListener("scroll", () => stepPlots.some(({ plot }) => plot.matches(":hover, :focus-visible")) || stopPointing());
byId("thinning").hidden = columnCount === data.stepCount;

view(["step", "range", "width"], () => placeRules("held", state.step));
view(["range"], () => {
  const [from, to] = [Math.max(Math.ceil(state.range[0]), columns.first[0]), Math.min(Math.floor(state.range[1]), columns.last.at(-1))];
  byId("range").textContent = `Showing steps ${whole(from)} to ${whole(to)}`;
});
