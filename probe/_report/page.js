"use strict";
// Names reach the page only through textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { target, tensors, edges } = data;
const [BLUE, ORANGE, VERMILLION, INK] = ["#0072b2", "#e69f00", "#d55e00", "#1a1a1a"];
const [NONFINITE, OVERFLOW, SHADES] = [1, 2, 15];
const hasLimits = target.overflow < 64;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const whole = (value) => value.toLocaleString("en-US");
const power = (n) => "2" + String(n).replace(/./g, (c) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[c] ?? "⁻");

function percent(share) {
  if (share === 0) return "0";
  if (share === 1) return "100%";
  return share < 0.001 ? "<0.1%" : `${Math.min(100 * share, 99.9).toFixed(1)}%`;
}

// ---- What a scale would lose

const gradients = tensors.filter((tensor) => tensor.isScaled && tensor.peak > 0);
const spectrum = new Map();
for (const { unscaled } of gradients) {
  unscaled.counts.forEach((count, at) => {
    if (count) spectrum.set(unscaled.low + at, (spectrum.get(unscaled.low + at) ?? 0) + count);
  });
}
const chosenBits = () => Number(byId("scale").value);

// The shares that become zero, are subnormal, are normal, and overflow.
function zones(bins, bits) {
  const counts = [0, 0, 0, 0];
  for (const [exponent, count] of bins) {
    const at = exponent + bits;
    counts[(at >= target.subnormal) + (at >= target.normal) + (at >= target.overflow)] += count;
  }
  const total = sum(counts) || 1;
  return counts.map((count) => count / total);
}

function lostAtScale({ isScaled, peak, unscaled }) {
  if (!isScaled || !peak) return null;
  const shares = zones(unscaled.counts.map((count, at) => [unscaled.low + at, count]), chosenBits());
  return shares[0] + shares[3];
}

function showScale() {
  const bits = chosenBits();
  const [under, subnormal, , over] = zones(spectrum, bits);
  const overflowing = gradients.filter(({ peak }) => peak * 2 ** bits > target.max).length;
  const inFull = bits >= 0 && bits < 34 ? ` = ${whole(2 ** bits)}` : "";
  const remark = bits === data.bestBits ? " (advised)" : bits === data.lastBits ? " (in use)" : "";
  byId("scale-value").textContent = power(bits) + inFull + remark;
  byId("scale-outcome").textContent =
    `Predicted in ${target.name}, of the non-zero gradient values: ${percent(under)} become zero, ` +
    `${percent(subnormal)} are subnormal, ${percent(over)} overflow. ` +
    `Tensors that overflow: ${whole(overflowing)} of ${whole(gradients.length)}.`;
  drawSpectrum(bits);
}

// ---- Drawing

function surface(id) {
  const canvas = byId(id);
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const box = (colour, ...rectangle) => {
    pen.fillStyle = colour;
    pen.fillRect(...rectangle);
  };
  const label = (text, x, y, align, colour = INK) => {
    [pen.fillStyle, pen.textAlign] = [colour, align];
    pen.fillText(text, x, y);
  };
  return { width, height, box, label };
}

function drawSpectrum(bits) {
  const { width, height, box, label } = surface("spectrum");
  const [low, high] = hasLimits ? [target.subnormal - 14, target.overflow + 10] : [-64, 64];
  const x = (exponent) => ((exponent - low) / (high - low)) * width;
  const floor = height - 22;
  const bands = [
    ["becomes zero", low, target.subnormal, VERMILLION + "24"],
    ["subnormal", target.subnormal, target.normal, ORANGE + "24"],
    ["normal", target.normal, target.overflow, "#ffffff"],
    ["overflows", target.overflow, high, VERMILLION + "24"],
  ];
  for (const [name, start, stop, colour] of hasLimits ? bands : []) {
    box(colour, x(start), 0, x(stop) - x(start), floor);
    label(name, x((start + stop) / 2), 12, "center");
  }
  const tallest = Math.max(...spectrum.values());
  for (const [exponent, count] of spectrum) {
    const bar = Math.max((count / tallest) * (floor - 28), 1.5);
    const at = Math.min(Math.max(exponent + bits, low), high - 1);
    box(BLUE, x(at) + 1, floor - bar, Math.max(x(low + 1) - 2, 1), bar);
  }
  box(INK, 0, floor, width, 1);
  const stride = hasLimits && width > 600 ? 5 : 20;
  for (let at = Math.ceil((low + 2) / stride) * stride; at < high - 1; at += stride) {
    box(INK, x(at), floor, 1, 4);
    label(power(at), x(at), floor + 14, "center");
  }
}

async function inflate(text) {
  const bytes = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function shade(level) {
  const t = (level - 1) / (SHADES - 1);
  return `rgb(${214 - 206 * t} ${230 - 182 * t} ${244 - 137 * t})`;
}

function drawHistory({ history, isScaled }, cells) {
  const { width, height, box, label } = surface("history");
  const showsScale = isScaled && data.scaleBits.some(Boolean);
  const reach = history.bins ? [history.low, history.low + history.bins] : [0];
  if (hasLimits) reach.push(target.subnormal, target.overflow);
  if (showsScale) reach.push(...data.scaleBits.map((bits) => Math.min(Math.max(bits, -64), 64)));
  const [low, high] = [Math.min(...reach) - 2, Math.max(...reach) + 2];
  const [left, right, top, bottom] = [84, width - 96, 32, height - 40];
  const x = (step) => left + ((step - edges[0]) / (edges.at(-1) - edges[0])) * (right - left);
  const y = (exponent) => bottom - ((exponent - low) / (high - low)) * (bottom - top);
  const skipped = new Set(data.skipped);

  for (let column = 0; column < edges.length - 1; column++) {
    const row = cells.subarray(column * (history.bins + 2), (column + 1) * (history.bins + 2));
    const start = Math.floor(x(edges[column]));
    const span = Math.max(Math.floor(x(edges[column + 1])) - start, 1);
    if (row[1]) box(shade(row[1]), start, bottom + 4, span, 10);
    row.subarray(2).forEach((level, bin) => {
      const [upper, lower] = [1, 0].map((end) => Math.round(y(history.low + bin + end)));
      if (level) box(shade(level), start, upper, span, Math.max(lower - upper, 1));
    });
    if (row[0]) box(row[0] & NONFINITE ? VERMILLION : ORANGE, start, 18, Math.max(span, 3), 10);
    if (skipped.has(column)) box(INK, start, 4, Math.max(span, 3), 10);
    if (showsScale) box(INK, start, y(data.scaleBits[column]) - 1, span, 1.5);
  }

  const limits = [
    ["overflows", target.overflow, VERMILLION],
    ["subnormal", target.normal, ORANGE],
    ["becomes zero", target.subnormal, VERMILLION],
  ];
  for (const [name, exponent, colour] of hasLimits ? limits : []) {
    for (let at = left; at < right; at += 8) box(colour, at, y(exponent) - 1, 5, 1.5);
    label(name, right + 6, y(exponent), "left");
  }
  label("skipped", left - 6, 9, "right");
  label("inf or NaN", left - 6, 23, "right");
  label("zero", left - 6, bottom + 9, "right");
  const stride = high - low > 80 ? 20 : 10;
  for (let at = Math.ceil((low + 1) / stride) * stride; at < high; at += stride) {
    label(power(at), left - 6, y(at), "right");
  }
  box(INK, left, bottom + 16, right - left, 1);
  const rough = Math.max((edges.at(-1) - edges[0]) / Math.max((right - left) / 110, 1), 1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((n) => n * decade).find((n) => n >= rough);
  for (let step = Math.ceil(edges[0] / gap) * gap; step <= edges.at(-1); step += gap) {
    box(INK, x(step), bottom + 16, 1, 4);
    label(whole(step), x(step), bottom + 30, "center");
  }
  label("step", left - 30, bottom + 30, "right");
}

// ---- One tensor's history

let selected = null;

function flaggedSteps(cells, stride, flag) {
  const spans = [];
  for (let column = 0; column < edges.length - 1; column++) {
    if (!(cells[column * stride] & flag)) continue;
    if (spans.at(-1)?.[1] === edges[column] - 1) spans.at(-1)[1] = edges[column + 1] - 1;
    else spans.push([edges[column], edges[column + 1] - 1]);
  }
  const texts = spans.map(([a, b]) => (a === b ? whole(a) : `${whole(a)} to ${whole(b)}`));
  return texts.slice(0, 5).join("; ") + (texts.length > 5 ? "; …" : "");
}

async function showHistory(tensor) {
  selected = tensor;
  const cells = await inflate(tensor.history.cells);
  if (selected !== tensor) return;
  for (const [other, row] of rows) row.setAttribute("aria-selected", other === tensor);
  byId("detail").hidden = false;
  const overflows = flaggedSteps(cells, tensor.history.bins + 2, OVERFLOW);
  const notes = [
    !tensor.dtype && "This variable has no gradient.",
    tensor.nonfinite_steps &&
      `Steps with inf or NaN: ${whole(tensor.nonfinite_steps)}, ` +
        `first at step ${whole(tensor.first_nonfinite_step)}.`,
    overflows && `Overflow is predicted (orange marks) within steps ${overflows}.`,
    "Values are as recorded; darker is a larger share.",
    tensor.isScaled && data.scaleBits.some(Boolean) && "The black line is the loss scale.",
  ];
  byId("detail-note").textContent = notes.filter(Boolean).join(" ");
  drawHistory(tensor, cells);
  byId("detail-name").textContent = tensor.name;
}

// ---- The table

const shareOf = (field) => (tensor) => (tensor.size ? tensor[field] / tensor.size : null);
const COLUMNS = [
  { title: "tensor", value: (t) => t.name, text: String, rises: true },
  { title: "values", value: (t) => (t.dtype ? t.values : null), text: whole },
  { title: "first inf/NaN", value: (t) => t.first_nonfinite_step, text: (step) => `step ${whole(step)}`, rises: true, isBad: () => true },
  { title: "zeros", value: shareOf("zeros"), text: percent, isBad: (share) => share === 1 },
  { title: "subnormal", value: shareOf("subnormal"), text: percent },
  { title: "underflow", value: shareOf("underflow"), text: percent },
  { title: "overflow", value: shareOf("overflow"), text: percent, isBad: (share) => share > 0 },
  { title: "max |x|", value: (t) => (t.dtype ? t.max_abs : null), text: (v) => (v ? v.toExponential(2) : "0") },
  { title: "lost at tried scale", value: lostAtScale, text: percent, isBad: (share) => share > 0.1 },
];
const rows = new Map();

function fill(cell, column, tensor) {
  const value = column.value(tensor);
  cell.textContent = value === null ? "–" : column.text(value);
  cell.classList.toggle("bad", value !== null && Boolean(column.isBad?.(value)));
}

function sortBy(column, header) {
  const state = header.getAttribute("aria-sort");
  const rises = state ? state === "descending" : Boolean(column.rises);
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rises ? "ascending" : "descending");
  const collator = new Intl.Collator("en", { numeric: true });
  const keyed = tensors.map((tensor) => [column.value(tensor), rows.get(tensor)]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (rises ? 1 : -1);
  });
  byId("tensors").tBodies[0].append(...keyed.map(([, row]) => row));
}

function search() {
  const wanted = byId("search").value.toLowerCase();
  for (const [tensor, row] of rows) row.hidden = !tensor.name.toLowerCase().includes(wanted);
  const shown = [...rows.values()].filter((row) => !row.hidden).length;
  byId("count").textContent = `${whole(shown)} of ${whole(rows.size)}. Click a row for its history.`;
}

function buildTable() {
  const table = byId("tensors");
  for (const column of COLUMNS) {
    const header = table.tHead.rows[0].appendChild(document.createElement("th"));
    header.appendChild(document.createElement("button")).textContent = column.title;
    header.addEventListener("click", () => sortBy(column, header));
  }
  for (const tensor of tensors) {
    const row = table.tBodies[0].appendChild(document.createElement("tr"));
    for (const column of COLUMNS) fill(row.insertCell(), column, tensor);
    const open = () => showHistory(tensor).then(() => byId("detail").scrollIntoView({ block: "nearest" }));
    row.tabIndex = 0;
    row.addEventListener("click", open);
    row.addEventListener("keydown", (event) => event.key === "Enter" && open());
    rows.set(tensor, row);
  }
}

// ---- Start

const centres = [0, data.lastBits, data.bestBits ?? 0];
byId("scale").min = Math.min(...centres) - 12;
byId("scale").max = Math.max(...centres) + 16;
byId("scale").value = data.bestBits ?? data.lastBits;
byId("what-if").hidden = !gradients.length;
byId("scale").addEventListener("input", () => {
  showScale();
  for (const [tensor, row] of rows) fill(row.lastChild, COLUMNS.at(-1), tensor);
});
byId("search").addEventListener("input", search);
addEventListener("resize", () => {
  showScale();
  if (selected) showHistory(selected);
});
buildTable();
search();
showScale();
if (tensors.length && edges.length) showHistory(tensors[0]);
