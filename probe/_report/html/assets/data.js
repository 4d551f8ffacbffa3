// What page.py wrote. packing.py describes the arrays.

const data = JSON.parse(byId("data").textContent);
const packed = JSON.parse(byId("histories").textContent);
const { target, tensors } = data;
// Of a format with float32's range, the limits lie outside the histogram.
const hasLimits = target.overflow < 64;

async function unpackBytes(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackNumbers({ fields, bytes }) {
  const planes = await unpackBytes(bytes);
  const length = planes.length / 8 / fields.length;
  const arrays = fields.map((field, number) => {
    const own = new Uint8Array(8 * length);
    for (let byte = 0; byte < 8; byte++) {
      const plane = (8 * number + byte) * length;
      for (let at = 0; at < length; at++) own[8 * at + byte] = planes[plane + at];
    }
    return [field, new Float64Array(own.buffer)];
  });
  return Object.fromEntries(arrays);
}

// The curves have a point for each step that was kept. The layer map and the histories share
// columns, each of the steps from `first` to `last`.
const [curves, columns, layerMap] = await Promise.all(
  [data.curves, packed.columns, packed.layerMap].map(unpackNumbers),
);
const columnCount = columns.first.length;
const gaps = curves.step.slice(1).map((step, at) => step - curves.step[at]);
const stride = gaps.reduce((a, b) => Math.min(a, b), gaps[0] ?? 1);
const columnEdges = [...columns.first, columns.last.at(-1) + stride].map((step) => step - stride / 2);
const wholeRun = [columnEdges[0], columnEdges.at(-1)];

// The index of the last of `sorted` that is at most `value`, or else 0.
function lastUpTo(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (sorted[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

const columnAt = (step) => lastUpTo(columns.first, step + stride / 2);

function pointNear(step) {
  const at = lastUpTo(curves.step, step);
  return curves.step[at + 1] - step < step - curves.step[at] ? at + 1 : at;
}
