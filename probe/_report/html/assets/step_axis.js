// What the plots over steps share: margins, zoom, the pointer and the keys.

const [FEWEST_STEPS_SHOWN, CELL_PIXELS, LEAST_MARK_PIXELS, CLICK_PIXELS] = [4, 2, 5, 6];
const RIGHT_PIXELS = 8;
const rulesOfPlots = [];

// Measured once for each width, since asking the browser for them is slow.
let [leftPixels, framePixels] = [0, 1];
view(["width"], () => {
  leftPixels = parseFloat(getComputedStyle(document.body).getPropertyValue("--labels"));
  framePixels = byId("curves").clientWidth - leftPixels - RIGHT_PIXELS;
});
const stepsPerPixel = () => (state.range[1] - state.range[0]) / framePixels;
const pixelOf = (step) => leftPixels + (step - state.range[0]) / stepsPerPixel();

function makeStepPlot(host, options = {}) {
  const plot = makePlot(host, { min_border_right: RIGHT_PIXELS, ...options });
  view(["range", "width"], () => {
    setRange(plot.x_range, state.range);
    plot.min_border_left = leftPixels;
    for (const axis of plot.xaxes) axis.ticker.setv({ min_interval: 1, desired_num_ticks: isNarrow() ? 3 : 10 });
  });
  for (const axis of plot.xaxes) axis.formatter = new Bokeh.NumeralTickFormatter({ format: "0,0" });
  return plot;
}

// `rows` have a value for each column, and 0 for none. They are put on an even grid over the steps
// in view. A cell that covers several columns shows the highest.
function gridOf(rows, y, dh, shade = (value) => value) {
  const width = stride * Math.ceil((CELL_PIXELS * stepsPerPixel()) / stride);
  const x = wholeRun[0] + width * Math.floor((state.range[0] - wholeRun[0]) / width);
  const cells = Math.ceil((state.range[1] - x) / width);
  const image = new Float32NDArray(rows.length * cells, [rows.length, cells]);
  for (let cell = 0; cell < cells; cell++) {
    const [first, last] = [columnAt(x + cell * width + stride / 2), columnAt(x + (cell + 1) * width - stride / 2)];
    for (let row = 0; row < rows.length; row++) {
      let most = 0;
      for (let column = first; column <= last; column++) most = Math.max(most, rows[row][column]);
      image[row * cells + cell] = most ? shade(most) : NaN;
    }
  }
  return { image, x, y, dw: cells * width, dh };
}

// A box over each run of marked columns. It is wide enough to be seen, however long the run is.
function marksOf(isMarked, box) {
  const [marks, stop] = [[], columnAt(state.range[1]) + 1];
  for (let column = columnAt(state.range[0]); column < stop; column++) {
    if (!isMarked(column)) continue;
    const from = columnEdges[column];
    while (column + 1 < stop && isMarked(column + 1)) column++;
    const to = columnEdges[column + 1];
    const pad = Math.max(LEAST_MARK_PIXELS * stepsPerPixel() - (to - from), 0) / 2;
    marks.push({ left: from - pad, right: to + pad, ...box });
  }
  return marks;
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
  for (const rules of rulesOfPlots) {
    rules[kind].hidden = !isInView(step);
    rules[kind].style.left = `${pixelOf(step)}px`;
  }
}

function stepUnder(plot, { clientX }) {
  return state.range[0] + (clientX - plot.getBoundingClientRect().left - leftPixels) * stepsPerPixel();
}

// A sideways drag zooms, by mouse or finger. A finger that moves up or down scrolls the page.
function addDragToZoom(plot) {
  const band = plot.appendChild(Object.assign(element("div"), { className: "band", hidden: true }));
  let [start, wasDragged] = [null, false];
  const spanTo = (event) => [start, clamp(stepUnder(plot, event), ...state.range)].sort((a, b) => a - b);

  function endDrag() {
    [start, band.hidden] = [null, true];
  }

  plot.addEventListener("pointerdown", (event) => {
    const step = stepUnder(plot, event);
    endDrag();
    wasDragged = false;
    if (event.isPrimary && !event.button && isInView(step)) start = step;
  });
  addEventListener("pointermove", (event) => {
    if (start === null) return;
    const [left, right] = spanTo(event).map(pixelOf);
    band.hidden = right - left < CLICK_PIXELS;
    Object.assign(band.style, { left: `${left}px`, width: `${right - left}px` });
  });
  addEventListener("pointerup", (event) => {
    wasDragged = !band.hidden;
    if (wasDragged) {
      update({ range: rangeWithin(...spanTo(event)) });
      stopPointing();
    }
    endDrag();
  });
  addEventListener("pointercancel", endDrag);
  // A mouse ends its drag with a click, which must not hold a step.
  plot.addEventListener("click", (event) => wasDragged && event.stopImmediatePropagation(), true);
}

// `steps` are those that the arrow keys visit. `read(step, down)` gives the tooltip's lines and the
// step that they are of; `down` is from 0 at the plot's top to 1, or null for the keyboard.
// `choose(down, column)` gives what a click changes besides the step. `keys` are its own actions.
function shareStepAxis(plot, { steps, read, choose = () => ({}), keys = {} }) {
  const rules = { pointed: element("div"), held: element("div") };
  for (const [kind, rule] of Object.entries(rules)) Object.assign(rule, { className: `rule ${kind}`, hidden: true });
  plot.append(...Object.values(rules));
  rulesOfPlots.push(rules);

  function pointAt({ clientX, clientY }) {
    const box = plot.getBoundingClientRect();
    const step = stepUnder(plot, { clientX });
    if (!isInView(step)) return stopPointing();
    const down = clamp((clientY - box.top) / (box.height - AXIS_PIXELS), 0, 0.9999);
    const found = read(step, down);
    showTooltip(found.lines, clientX, clientY);
    placeRules("pointed", found.step);
    return { step: found.step, ...choose(down, columnAt(step)) };
  }

  function moveTo(at) {
    const step = steps[clamp(at, 0, steps.length - 1)];
    update({ step, range: isInView(step) ? state.range : rangeAround(step) }, "arrows");
  }

  function readHeldStep() {
    stopPointing();
    if (!isInView(state.step)) return;
    const box = plot.getBoundingClientRect();
    showTooltip(read(state.step, null).lines, box.left + pixelOf(state.step), box.top);
  }

  addDragToZoom(plot);
  onPointing(plot, pointAt);
  plot.addEventListener("blur", stopPointing);
  plot.addEventListener("click", (event) => update(pointAt(event) ?? {}));
  plot.addEventListener("dblclick", () => update({ range: wholeRun }));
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
      ...keys,
    };
    if (event.key === "Escape") stopPointing();
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
    readHeldStep();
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
byId("thinning").hidden = columnCount === data.stepCount;

view(["step", "range", "width"], () => placeRules("held", state.step));
view(["range"], () => {
  const [from, to] = [Math.max(Math.ceil(state.range[0]), columns.first[0]), Math.min(Math.floor(state.range[1]), columns.last.at(-1))];
  byId("range").textContent = `Showing steps ${whole(from)} to ${whole(to)}`;
});
