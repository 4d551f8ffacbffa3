// Layer against step.

const [ROW_PIXELS, LABEL_PIXELS, TALLEST_MAP] = [22, 12, 620];
const DARKEST_TO_PALEST_BITS = 48;
let mapRows = [];

const unfolded = data.layers.map((label, layer) => ({ label, layers: [layer] }));
const cellOf = (layer, column) => layer * columnCount + column;
const rowLabel = ({ label, layers }) => (layers.length > 1 ? `${label} ×${layers.length}` : data.layers[layers[0]]);

// For each column, the highest of the row's layers.
function valuesOf(cells, { layers }) {
  const own = layers.map((layer) => cells.subarray(cellOf(layer, 0), cellOf(layer + 1, 0)));
  return own.reduce((most, values) => most.map((value, column) => Math.max(value, values[column])));
}

// As exponents. They are of the whole run, so that a shade means the same at any zoom.
function shadeRange() {
  let [low, high] = [Infinity, 0];
  for (const value of layerMap.largest) {
    if (value && value < low) low = value;
    if (value > high) high = value;
  }
  const top = Math.floor(Math.log2(high)) + 1;
  return high ? [Math.max(Math.floor(Math.log2(low)), top - DARKEST_TO_PALEST_BITS), top] : null;
}

const mapShades = shadeRange();
const statesSeen = Object.entries(data.layerStates).filter(([code]) => layerMap.state.includes(Number(code)));

function rowsShown(rows) {
  const isFound = searched();
  const found = new Set(tensors.filter((_, number) => isFound[number]).map(({ layer }) => layer));
  const kept = rows.map((row) => ({ ...row, layers: row.layers.filter((layer) => found.has(layer)) }));
  return kept.filter(({ layers }) => layers.length);
}

const mapPixels = () => clamp(ROW_PIXELS * (state.folded ? data.folds : unfolded).length, 60, TALLEST_MAP);

function arrangeMapRows() {
  // Searching leaves the height alone, or the search box would move.
  byId("layer-map").style.height = `${mapPixels() + AXIS_PIXELS}px`;
  mapRows = rowsShown(state.folded ? data.folds : unfolded);
}

// As many rows as there is room for, among them that of the chosen tensor.
function labelMapRows() {
  const every = Math.ceil((LABEL_PIXELS * mapRows.length) / mapPixels());
  const chosen = mapRows.findIndex(({ layers }) => layers.includes(tensors[state.tensor].layer));
  const labels = [...mapRows.keys()].filter((row) => row % every === Math.max(chosen, 0) % every).map((row) => {
    const label = Object.assign(element("li"), { title: rowLabel(mapRows[row]), className: row === chosen ? "chosen" : "" });
    label.append(element("bdi", label.title));
    label.style.top = `${((row + 0.5) * mapPixels()) / mapRows.length}px`;
    label.addEventListener("click", () => update(chooseLayer(mapRows[row].layers[0])));
    return label;
  });
  byId("layer-labels").replaceChildren(...labels);
}

function addLayerMap() {
  const plot = makeStepPlot(byId("layer-map"), { y_axis_type: null, y_range: [0, 1] });
  const [setShades, setMarks] = [addShades(plot, ...(mapShades ?? [0, 1])), addBoxes(plot)];
  view(["range", "width", "folded", "search"], () => {
    const upward = [...mapRows].reverse();
    const half = Math.max(1 / upward.length, LEAST_MARK_PIXELS / mapPixels()) / 2;
    const states = upward.map((row) => valuesOf(layerMap.state, row));
    const marks = statesSeen.flatMap(([code, [, color]]) =>
      states.flatMap((own, row) => {
        const middle = (row + 0.5) / upward.length;
        return marksOf((column) => own[column] === Number(code), { top: middle + half, bottom: middle - half, color });
      }),
    );
    setMarks(marks);
    setShades(upward.length ? [gridOf(upward.map((row) => valuesOf(layerMap.largest, row)), 0, 1, Math.log2)] : []);
  });
}

// The layer of a row that is worst off in this column.
function layerAt(down, column) {
  if (down === null) return tensors[state.tensor].layer ?? undefined;
  const row = mapRows[Math.floor(down * mapRows.length)];
  const worse = (a, b) => {
    const [one, other] = [cellOf(a, column), cellOf(b, column)];
    return (layerMap.state[other] - layerMap.state[one] || layerMap.largest[other] - layerMap.largest[one]) > 0 ? b : a;
  };
  return row?.layers.reduce(worse);
}

function layerLines(layer, column) {
  if (layer === undefined) return [];
  const [largest, trouble] = [layerMap.largest[cellOf(layer, column)], data.layerStates[layerMap.state[cellOf(layer, column)]]];
  return [`layer ${data.layers[layer]}`, trouble?.[0], largest && `largest gradient ${exact(largest)}`].filter(Boolean);
}

// Its tensor that is most at risk, unless one of its tensors is chosen already.
function chooseLayer(layer) {
  if (layer === undefined || layer === tensors[state.tensor].layer) return {};
  return { tensor: tensors.findIndex((tensor) => tensor.layer === layer) };
}

function moveThroughLayers(way) {
  const at = mapRows.findIndex(({ layers }) => layers.includes(tensors[state.tensor].layer));
  const step = isInView(state.step) ? state.step : stepInColumn(state.range[0] + stride / 2);
  update({ step, ...chooseLayer(mapRows[at + way]?.layers[0]) }, "arrows");
}

if (columnCount && data.layers.length) {
  shareStepAxis(byId("layer-map"), {
    steps: columns.first,
    read(step, down) {
      const column = columnAt(step);
      return { step: stepInColumn(step), lines: columnLines(column, layerLines(layerAt(down, column), column)) };
    },
    choose: (down, column) => chooseLayer(layerAt(down, column)),
    keys: { ArrowUp: () => moveThroughLayers(-1), ArrowDown: () => moveThroughLayers(1) },
  });
  const ramp = mapShades ? mapShades.map(power).join(" to ") : "none";
  showKey("layer-key", [[`largest gradient, as scaled: ${ramp}`], ...statesSeen.map(([, entry]) => entry)]);
  view(["folded", "search"], arrangeMapRows);
  view(["folded", "search", "tensor"], labelMapRows);
  addLayerMap();
}
