// Layer against step.

const [ROW_PIXELS, LABEL_PIXELS, TALLEST_MAP] = [22, 12, 620];
const DARKEST_TO_PALEST_BITS = 48;
let mapRows = [];

const unfolded = data.layers.map((label, layer) => ({ label, layers: [layer] }));
const cellOf = (layer, column) => layer * columnCount + column;
const highestIn = (values, { layers }, column) => layers.reduce((most, layer) => Math.max(most, values[cellOf(layer, column)]), 0);
const rowLabel = ({ label, layers }) => (layers.length > 1 ? `${label} ×${layers.length}` : data.layers[layers[0]]);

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

  const [start, stop] = columnsShown();
  let [low, high] = [Infinity, -Infinity];
  const z = mapRows.map((row) =>
    Array.from({ length: stop - start }, (_, at) => {
      const bits = Math.log2(highestIn(layerMap.largest, row, start + at));
      if (!Number.isFinite(bits)) return null;
      [low, high] = [Math.min(low, bits), Math.max(high, bits)];
      return bits;
    }),
  );
  const hasGradients = low <= high;
  [low, high] = [Math.floor(Math.max(low, high - DARKEST_TO_PALEST_BITS)), Math.floor(high) + 1];
  const y = Array.from({ length: mapRows.length + 1 }, (_, row) => row - 0.5);
  const heatmap = { type: "heatmap", x: columnEdges.slice(start, stop + 1), y, z, zmin: low, zmax: high, colorscale: BLUES, showscale: false };

  const half = Math.max(0.5, (3 * mapRows.length) / pixels);
  const marks = Object.entries(data.layerStates).map(([code, [, colour]]) => {
    const isIn = (row) => (column) => highestIn(layerMap.state, row, column) === Number(code);
    return marksTrace(plot, colour, mapRows.map((row, at) => ({ isMarked: isIn(row), top: at - half, bottom: at + half })));
  });
  const states = Object.entries(data.layerStates).filter(([code]) => layerMap.state.includes(Number(code)));
  const ramp = hasGradients ? `${power(low)} to ${power(high)}` : "none";
  showKey("layer-key", [[`largest gradient, as scaled: ${ramp}`], ...states.map(([, entry]) => entry)]);

  const yaxis = { range: [mapRows.length - 0.5, -0.5], fixedrange: true, showgrid: false, zeroline: false, ...labelTicks(pixels) };
  return drawOverSteps(plot, hasGradients ? [heatmap, ...marks] : marks, { yaxis, xaxis: { showgrid: false } });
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
  byId("layer-map").addEventListener("keydown", moveThroughLayers);
  view(["range", "width", "folded", "search", "tensor"], drawLayerMap);
}
