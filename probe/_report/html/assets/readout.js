// The values at a step, as lines of text, and the tooltip that shows them.

function pointLines(at) {
  const { step, loss, hasLoss, norm, scale, skipped, nonfinite, routine } = curves;
  const lines = [
    `step ${whole(step[at])}`,
    hasLoss[at] && `loss ${exact(loss[at])}`,
    !Number.isNaN(norm[at]) && `gradient norm ${rounded(norm[at], 6)}`,
    `loss scale ${scaleText(scale[at])}`,
    nonfinite[at] && `inf or NaN in the gradients, ${skipped[at] ? "skipped" : "not skipped"}`,
    routine[at] && "this skip is routine for a loss scaler",
  ];
  return lines.filter(Boolean);
}

const isOneStep = (column) => columns.first[column] === columns.last[column];

// `own` lines go after the step, and before what the whole model did at it.
function columnLines(column, own) {
  const [first, last] = [columns.first[column], columns.last[column]];
  if (!isOneStep(column)) return [`steps ${whole(first)} to ${whole(last)}`, ...own];
  const at = pointNear(first);
  return [`step ${whole(first)}`, ...own, ...(curves.step[at] === first ? pointLines(at).slice(1) : [])];
}

let shownAtScroll = 0;

function showTooltip(lines, x, y) {
  shownAtScroll = scrollY;
  const tooltip = byId("tooltip");
  Object.assign(tooltip, { hidden: false, textContent: lines.join("\n") });
  tooltip.style.left = "0";
  const { width, height } = tooltip.getBoundingClientRect();
  const left = x + 14 + width < document.documentElement.clientWidth ? x + 14 : x - 14 - width;
  tooltip.style.left = `${Math.max(left, 4)}px`;
  tooltip.style.top = `${clamp(y + 14, 4, innerHeight - height - 4)}px`;
}

function stopPointing() {
  byId("tooltip").hidden = true;
  for (const rule of document.querySelectorAll(".rule.pointed")) rule.hidden = true;
}

// A finger cannot hover, so a tap points. Its tooltip goes at the next touch, or on scrolling.
function onPointing(host, point) {
  host.addEventListener("pointermove", point);
  host.addEventListener("click", point);
  host.addEventListener("pointerleave", (event) => event.pointerType === "touch" || stopPointing());
}

for (const type of ["pointerdown", "pointercancel", "popstate", "resize"]) addEventListener(type, stopPointing);
addEventListener("scroll", () => scrollY === shownAtScroll || stopPointing());
