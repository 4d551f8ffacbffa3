// Numbers and names as text. A user's text reaches the page only through textContent.

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const whole = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 17 }).format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const power = (n) => "2" + String(n).replace(/./g, (c) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[c] ?? "⁻");

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function percent(share) {
  if (share === 0) return "0";
  if (share === 1) return "100%";
  return share < 0.001 ? "<0.1%" : `${Math.min(100 * share, 99.9).toFixed(1)}%`;
}

function rounded(value, digits) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const near = Number(value.toPrecision(digits));
  const isPlain = near === 0 || (Math.abs(near) >= 1e-4 && Math.abs(near) < 1e10);
  return isPlain ? whole(near) : near.toExponential();
}

// The fewest digits that give the value back, in float32 if it is one.
function exact(value) {
  const narrow = Math.fround(value) === value && !Number.isInteger(value) ? Math.fround : Number;
  let digits = 1;
  while (digits < 17 && narrow(Number(value.toPrecision(digits))) !== value) digits++;
  return rounded(value, digits);
}

function scaleText(scale) {
  const bits = Math.log2(scale);
  if (!Number.isInteger(bits) || bits === 0) return exact(scale);
  return `${power(bits)} = ${bits > 0 && bits < 34 ? whole(scale) : rounded(scale, 6)}`;
}
