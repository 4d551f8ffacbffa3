// Trying a loss scale. The verdict counts the table's marks, so the two cannot disagree.

const binsOf = ({ unscaled }) => unscaled.counts.map((count, at) => [unscaled.low + at, count]);
const gradients = tensors.filter(({ unscaled }) => unscaled?.counts.length);
const spectrum = new Map();
for (const [exponent, count] of gradients.flatMap(binsOf)) {
  if (count) spectrum.set(exponent, (spectrum.get(exponent) ?? 0) + count);
}

// The shares that become zero, are subnormal, are normal, and overflow.
function zonesOf(bins) {
  const counts = [0, 0, 0, 0];
  for (const [exponent, count] of bins) {
    const at = exponent + state.bits;
    counts[(at >= target.subnormal) + (at >= target.normal) + (at >= target.overflow)] += count;
  }
  return counts.map((count) => count / sum(counts));
}

function lostAtScale(tensor) {
  if (!tensor.unscaled?.counts.length) return null;
  const [underflow, , , overflow] = zonesOf(binsOf(tensor));
  return underflow + overflow;
}

const HARMS = ["overflows", "underflows"];

function outcomeOf({ limits, isNoise }) {
  if (!limits) return isNoise ? "noise" : null;
  return state.bits > limits[1] ? "overflows" : state.bits < limits[0] ? "underflows" : "safe";
}

function verdict() {
  const outcomes = tensors.map(outcomeOf);
  const harms = HARMS.map((harm) => [harm, outcomes.filter((outcome) => outcome === harm).length]).filter(([, count]) => count);
  if (harms.length) {
    const counts = harms.map(([harm, count]) => `${counted(count, "tensor")} ${count === 1 ? harm : harm.slice(0, -1)}`);
    return ["bad", `Not safe: ${counts.join(", and ")}, as marked in the table.`];
  }
  if (data.bits.lowest === null) return ["", "Unknown: this run does not show a safe range."];
  return ["safe", "Safe: the table marks no tensor at this scale."];
}

function showScale() {
  const { best, used } = data.bits;
  const remarks = [state.bits === best && "advised", state.bits === used && "in use"].filter(Boolean);
  const text = scaleText(2 ** state.bits) + (remarks.length ? ` (${remarks.join(", ")})` : "");
  byId("scale").value = state.bits;
  byId("scale").setAttribute("aria-valuetext", text);
  byId("scale-value").textContent = text;
  [byId("scale-verdict").className, byId("scale-verdict").textContent] = verdict();
  const [under, subnormal, , over] = zonesOf(spectrum).map(percent);
  byId("scale-outcome").textContent =
    `Predicted in ${target.name}, of the non-zero gradient values: ${under} become zero, ${subnormal} are subnormal, ${over} overflow.`;
}

function drawSpectrum() {
  const plot = byId("spectrum");
  const [low, high] = hasLimits ? [target.subnormal - 14, target.overflow + 12] : [target.subnormal - 30, target.overflow + 30];
  const bars = new Map();
  for (const [exponent, count] of spectrum) {
    const at = clamp(exponent + state.bits, low, high - 1);
    bars.set(at, (bars.get(at) ?? 0) + count);
  }
  const [counts, tallest] = [[...bars.values()], Math.max(...bars.values())];
  const from = (at) => (at === low ? "0" : power(at));
  const to = (at) => (at === high - 1 ? "any size" : power(at + 1));
  const trace = {
    type: "bar",
    x: [...bars.keys()].map((at) => at + 0.5),
    // A single value, such as one that overflows, still gets a bar that can be seen.
    y: counts.map((count) => Math.max(count / tallest, 0.01)),
    width: 0.85,
    marker: { color: BLUE },
    hovertext: [...bars].map(([at, count]) => `${from(at)} to ${to(at)}: ${counted(count, "value")}`),
    hoverinfo: "text",
  };
  const zones = [
    ["zero", low, target.subnormal, VERMILLION],
    [hasLimits ? "subnormal" : "", target.subnormal, target.normal, ORANGE],
    ["normal", target.normal, target.overflow, "#ffffff"],
    ["overflow", target.overflow, high, VERMILLION],
  ];
  const layout = {
    ...baseLayout(plot),
    margin: { l: 4, r: 4, t: 4, b: 24 },
    hovermode: "x",
    dragmode: false,
    xaxis: { range: [low, high], fixedrange: true, showline: true, ticks: "outside", ticklen: 3, ...powerTicks(low + 2, high - 2, isNarrow() ? 8 : 16) },
    yaxis: { range: [0, 1.2], fixedrange: true, visible: false },
    shapes: zones.map(([, x0, x1, fillcolor]) => ({ type: "rect", x0, x1, y0: 0, y1: 1.2, fillcolor, opacity: 0.14, layer: "below", line: { width: 0 } })),
    annotations: zones.filter(([text]) => text).map(([text, x0, x1]) => ({ text, x: (x0 + x1) / 2, y: 1.12, showarrow: false })),
  };
  return Plotly.react(plot, [trace], layout, PLOT_CONFIG);
}

function buildSlider() {
  const { best, used, lowest, highest } = data.bits;
  const known = [0, ...Object.values(data.bits).filter((bits) => bits !== null)];
  const [min, max] = [Math.min(...known) - 12, Math.max(...known) + 16];
  Object.assign(byId("scale"), { min, max });
  const along = (bits) => `${(100 * (bits - min)) / (max - min)}%`;
  const safe = byId("safe-range");
  safe.textContent = lowest === null ? "no safe range is known" : `safe range: ${power(lowest)} to ${power(highest)}`;
  safe.style.setProperty("--from", lowest === null ? "0%" : along(lowest - 0.5));
  safe.style.setProperty("--to", lowest === null ? "0%" : along(highest + 0.5));
  byId("scale").addEventListener("input", (event) => update({ bits: Number(event.target.value) }));
  byId("scale-best").hidden = best === null;
  byId("scale-best").addEventListener("click", () => update({ bits: best }));
  byId("scale-used").addEventListener("click", () => update({ bits: used }));
}

byId("what-if").hidden = !gradients.length;
if (gradients.length) {
  buildSlider();
  view(["bits"], showScale);
  view(["bits", "width"], drawSpectrum);
}
