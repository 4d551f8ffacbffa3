// Trying a loss scale. The verdict counts the table's marks, so the two cannot disagree.

const binsOf = ({ unscaled }) => unscaled.counts.map((count, at) => [unscaled.low + at, count]);
// As in the advice, rounding noise is left out.
const gradients = tensors.filter(({ unscaled, isNoise }) => unscaled?.counts.length && !isNoise);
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

// The marks are of the gradients' range. That makes a scale safe only if nothing else went wrong.
const isRangeEnough = !data.isBeyondScaling && data.failedAt === null;
const MOST_NAMED = 5;

function outcomeAt(bits, { limits, isNoise }) {
  if (!limits) return isNoise ? "noise" : null;
  return bits > limits[1] ? "overflows" : bits < limits[0] ? "underflows" : isRangeEnough ? "safe" : "in range";
}

const outcomeOf = (tensor) => outcomeAt(state.bits, tensor);

// Such as "1 tensor overflows, and 2 tensors underflow".
function harmsAt(bits) {
  const counts = HARMS.map((harm) => [harm, tensors.filter((tensor) => outcomeAt(bits, tensor) === harm).length]);
  const phrases = counts.map(([harm, count]) => count && `${counted(count, "tensor")} ${count === 1 ? harm : harm.slice(0, -1)}`);
  return phrases.filter(Boolean).join(", and ");
}

function scaleName(bits) {
  return bits === data.bits.used ? "the scale in use" : bits === data.bits.best ? "the advised scale" : "the tried scale";
}

function verdict() {
  const [harms, where] = [harmsAt(state.bits), `at ${scaleName(state.bits)}`];
  if (data.isBeyondScaling) {
    return ["bad", `Not safe at any scale: the trouble is in the forward pass, and no loss scale cures it.${harms && ` Also, ${harms} ${where}.`}`];
  }
  if (harms) return ["bad", `Not safe ${where}: ${harms}.`];
  if (data.bits.lowest === null) return ["", "Unknown: this run does not show a safe range."];
  if (!isRangeEnough) return ["", `Unknown: the gradients were in range ${where} until step ${whole(data.failedAt)}, where the run failed.`];
  return ["safe", `Safe ${where}: it harms no gradient.`];
}

// Those that the scale is furthest from suiting come first.
function nameHarmed() {
  const excess = ({ limits }) => (limits ? Math.max(limits[0] - state.bits, state.bits - limits[1]) : 0);
  const harmed = tensors.filter((tensor) => excess(tensor) > 0).sort((a, b) => excess(b) - excess(a) || lostAtScale(b) - lostAtScale(a));
  const buttons = harmed.slice(0, MOST_NAMED).map((tensor) => {
    return Object.assign(element("button", tensor.name), { onclick: () => goToTensor(tensors.indexOf(tensor)) });
  });
  if (harmed.length > MOST_NAMED) {
    buttons.push(Object.assign(element("button", `and ${whole(harmed.length - MOST_NAMED)} more, in the table`), { onclick: goToHarmed }));
  }
  byId("scale-harmed").replaceChildren(...buttons);
}

function showScale() {
  const { best, used } = data.bits;
  const remarks = [state.bits === best && "advised", state.bits === used && "in use"].filter(Boolean);
  const text = scaleText(2 ** state.bits) + (remarks.length ? ` (${remarks.join(", ")})` : "");
  byId("scale").value = state.bits;
  byId("scale").setAttribute("aria-valuetext", text);
  byId("scale-value").textContent = text;
  [byId("scale-verdict").className, byId("scale-verdict").textContent] = verdict();
  const harmsInUse = state.bits !== used && harmsAt(used);
  byId("scale-in-use").textContent = harmsInUse ? `Not safe at the scale in use (${scaleText(2 ** used)}): ${harmsInUse}.` : "";
  nameHarmed();
  const [under, subnormal, , over] = zonesOf(spectrum).map(percent);
  byId("scale-outcome").textContent =
    `Predicted in ${target.name}, of the non-zero gradient values: ${under} become zero, ${subnormal} are subnormal, ${over} overflow.`;
}

function addSpectrum() {
  const [host, margin] = [byId("spectrum"), hasLimits ? 13 : 30];
  const [low, high] = [target.subnormal - margin, target.overflow + margin];
  const plot = makePlot(host, { x_range: [low, high], y_range: [0, 1.2], y_axis_type: null, min_border_left: 0, min_border_right: 0 });
  const zones = [
    ["zero", low, target.subnormal, VERMILLION],
    [hasLimits ? "subnormal" : "", target.subnormal, target.normal, ORANGE],
    ["normal", target.normal, target.overflow, "white"],
    ["overflow", target.overflow, high, VERMILLION],
  ];
  addBoxes(plot, { fill_alpha: 0.14 })(zones.map(([, left, right, color]) => ({ left, right, bottom: 0, top: 1.2, color })));
  for (const [text, left, right] of zones) {
    addLabel(plot, { text, x: (left + right) / 2, y: 1.08, text_align: "center" });
  }
  view(["width"], () => setTicks(plot.xaxes, powerLabels(low + 2, high - 2, isNarrow() ? 8 : 16)));

  const [setBars, bars] = [addBoxes(plot), new Map()];
  view(["bits"], () => {
    bars.clear();
    for (const [exponent, count] of spectrum) {
      const at = clamp(exponent + state.bits, low, high - 1);
      bars.set(at, (bars.get(at) ?? 0) + count);
    }
    const tallest = Math.max(...bars.values());
    // A single value, such as one that overflows, still gets a bar that can be seen.
    setBars([...bars].map(([at, count]) => ({ left: at + 0.08, right: at + 0.92, bottom: 0, top: Math.max(count / tallest, 0.01), color: BLUE })));
  });
  onPointing(host, ({ clientX, clientY }) => {
    const box = host.getBoundingClientRect();
    const at = clamp(Math.floor(low + ((high - low) * (clientX - box.left)) / box.width), low, high - 1);
    const span = at === low ? `under ${power(at + 1)}` : `from ${power(at)} ${at === high - 1 ? "up" : `to ${power(at + 1)}`}`;
    showTooltip([span, counted(bars.get(at) ?? 0, "value")], clientX, clientY);
  });
}

function buildSlider() {
  const { best, used, lowest, highest } = data.bits;
  const known = [0, ...Object.values(data.bits).filter((bits) => bits !== null)];
  const [min, max] = [Math.min(...known) - 12, Math.max(...known) + 16];
  Object.assign(byId("scale"), { min, max });
  const along = (bits) => `${(100 * (bits - min)) / (max - min)}%`;
  const safe = byId("safe-range");
  safe.textContent = lowest === null ? "no safe range is known" : `${isRangeEnough ? "safe range" : "gradients in range"}: ${power(lowest)} to ${power(highest)}`;
  safe.classList.toggle("unproven", !isRangeEnough || lowest === null);
  safe.style.setProperty("--from", lowest === null ? "0%" : along(lowest - 0.5));
  safe.style.setProperty("--to", lowest === null ? "0%" : along(highest + 0.5));
  byId("scale").addEventListener("input", (event) => update({ bits: Number(event.target.value) }, "slider"));
  byId("scale-best").hidden = best === null;
  byId("scale-best").addEventListener("click", () => update({ bits: best }));
  byId("scale-used").addEventListener("click", () => update({ bits: used }));
}

byId("what-if").hidden = !gradients.length;
if (gradients.length) {
  buildSlider();
  view(["bits"], showScale);
  addSpectrum();
}
