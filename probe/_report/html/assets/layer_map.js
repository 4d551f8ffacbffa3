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

// The rows that have room for a label, among them that of the chosen tensor.
function labelTicks(pixels) {
  const every = Math.ceil((LABEL_PIXELS * mapRows.length) / pixels);
  const chosen = mapRows.findIndex(({ layers }) => layers.includes(tensors[state.tensor].layer));
  const tickvals = [...mapRows.keys()].filter((row) => row % every === Math.max(chosen, 0) % every);
  const ticktext = tickvals.map((row) => {
    const text = plotText(shortened(rowLabel(mapRows[row]), isNarrow() ? 18 : 41));
    return row === chosen ? `<span style="color:${BLUE};text-decoration:underline">${text}</span>` : text;
  });
  return { tickvals, ticktext, tickfont: { size: 10 } };
}

function drawLayerMap() {
  const plot = byId("layer-map");
  const rows = state.folded ? data.folds : unfolded;
  // Searching leaves the height alone, or the search box would move.
  const pixels = clamp(ROW_PIXELS * rows.length, 60, TALLEST_MAP);
  plot.style.height = `${pixels + margins().t + margins().b}px`;
  mapRows = rowsShown(rows);

  const half = Math.max(0.5, (LEAST_MARK_PIXELS * mapRows.length) / pixels / 2);
  const states = mapRows.map((row) => valuesOf(layerMap.state, row));
  const traces = statesSeen.map(([code, [, colour]]) => {
    const marked = states.map((own, row) => ({ isMarked: (column) => own[column] === Number(code), top: row - half, bottom: row + half }));
    return marksTrace(plot, colour, marked);
  });
  if (mapShades && mapRows.length) {
    const largest = mapRows.map((row) => valuesOf(layerMap.largest, row));
    traces.push({ ...heatmapTrace(plot, largest, Math.log2), zmin: mapShades[0], zmax: mapShades[1] });
  }
  const yaxis = { range: [mapRows.length - 0.5, -0.5], fixedrange: true, showgrid: false, zeroline: false, ...labelTicks(pixels) };
  return drawOverSteps(plot, traces, { yaxis, xaxis: { showgrid: false } });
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

function moveThroughLayers(event) {
  const way = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!way) return;
  event.preventDefault();
  const at = mapRows.findIndex(({ layers }) => layers.includes(tensors[state.tensor].layer));
  update(chooseLayer(mapRows[at + way]?.layers[0]));
}

if (columnCount && data.layers.length) {
  shareStepAxis(byId("layer-map"), {
    steps: columns.first,
    read(step, down) {
      const column = columnAt(step);
      return { step: stepInColumn(step), lines: columnLines(column, layerLines(layerAt(down, column), column)) };
    },
    choose: (down, column) => chooseLayer(layerAt(down, column)),
  });
  const ramp = mapShades ? mapShades.map(power).join(" to ") : "none";
  showKey("layer-key", [[`largest gradient, as scaled: ${ramp}`], ...statesSeen.map(([, entry]) => entry)]);
  byId("layer-map").addEventListener("keydown", moveThroughLayers);
  view(["range", "width", "folded", "search", "tensor"], drawLayerMap);
}
