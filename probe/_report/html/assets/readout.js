// The values at a step, as lines of text, and the tooltip that shows them.

function pointLines(at) {
  const { step, loss, hasLoss, norm, scale, skipped, nonfinite } = curves;
  const lines = [
    `step ${whole(step[at])}`,
    hasLoss[at] && `loss ${exact(loss[at])}`,
    !Number.isNaN(norm[at]) && `gradient norm ${rounded(norm[at], 6)}`,
    `loss scale ${scaleText(scale[at])}`,
    nonfinite[at] && `inf or NaN in the gradients, ${skipped[at] ? "skipped" : "not skipped"}`,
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

function showTooltip(lines, x, y) {
  const tooltip = byId("tooltip");
  Object.assign(tooltip, { hidden: false, textContent: lines.join("\n") });
  tooltip.style.left = "0";
  const { width, height } = tooltip.getBoundingClientRect();
  const left = x + 14 + width < document.documentElement.clientWidth ? x + 14 : x - 14 - width;
  tooltip.style.left = `${Math.max(left, 4)}px`;
  tooltip.style.top = `${clamp(y + 14, 4, innerHeight - height - 4)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}
