// Making Bokeh figures. A user's names are never given to Bokeh: they are HTML beside the plots.

const [BLUE, ORANGE, VERMILLION, GREY, INK] = ["#0072b2", "#e69f00", "#d55e00", "#8c8c8c", "#1a1a1a"];
const BLUES = ["#d6e6f4", "#549ecd", "#08306b"];
const AXIS_PIXELS = 28;
const FONT = "system-ui, sans-serif";
Bokeh.logger.set_level("warn");
const { Float32NDArray } = Bokeh.require("core/util/ndarray");
const plotsToShow = [];

const isNarrow = () => innerWidth <= 700;

// It fills `host`, once main.js has shown it.
function makePlot(host, options) {
  const plot = Bokeh.Plotting.figure({
    name: host.id,
    sizing_mode: "stretch_both",
    x_range: [0, 1],
    y_range: [1, 2],
    tools: "",
    toolbar_location: null,
    border_fill_color: null,
    outline_line_color: null,
    min_border_top: 0,
    min_border_bottom: options.x_axis_type === null ? 0 : AXIS_PIXELS,
    ...options,
  });
  for (const axis of [...plot.xaxes, ...plot.yaxes]) {
    axis.setv({ major_label_text_font: FONT, major_label_text_color: INK, minor_tick_line_color: null, major_tick_in: 0, major_tick_out: 3 });
  }
  for (const grid of plot.center) grid.visible = false;
  plotsToShow.push([plot, host]);
  return plot;
}

// Adds a glyph whose `fields` come from data. Gives the function that sets that data.
function addGlyph(plot, glyph, fields, style) {
  const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(fields.map((field) => [field, []])) });
  plot[glyph]({ ...Object.fromEntries(fields.map((field) => [field, { field }])), ...style, source });
  return (values) => (source.data = values);
}

// Each box has `left`, `right`, `top`, `bottom` and `color`.
function addBoxes(plot, style = {}) {
  const fields = ["left", "right", "top", "bottom", "color"];
  const set = addGlyph(plot, "quad", fields, { line_color: null, ...style });
  return (boxes) => set(Object.fromEntries(fields.map((field) => [field, boxes.map((box) => box[field])])));
}

// Shades from `low` to `high`, and NaN is blank. Each grid has `image`, `x`, `y`, `dw` and `dh`.
function addShades(plot, low, high) {
  const palette = Bokeh.Palettes.interp_palette(BLUES, 64);
  const color_mapper = new Bokeh.LinearColorMapper({ palette, low, high, nan_color: "#00000000" });
  const fields = ["image", "x", "y", "dw", "dh"];
  const set = addGlyph(plot, "image", fields, { color_mapper });
  return (grids) => set(Object.fromEntries(fields.map((field) => [field, grids.map((grid) => grid[field])])));
}

function addLabel(plot, label) {
  plot.add_layout(new Bokeh.Label({ text_font: FONT, text_font_size: "11px", text_color: INK, ...label }));
}

function setRange(range, [start, end]) {
  range.setv({ start, end });
}

// `labels` are pairs of a place and a text.
function setTicks([axis], labels) {
  axis.setv({ ticker: new Bokeh.FixedTicker({ ticks: labels.map(([at]) => at) }), major_label_overrides: new Map(labels) });
}

// For an axis of exponents.
function powerLabels(low, high, most) {
  const gap = [1, 2, 5, 10, 20, 50, 100, 500].find((n) => (high - low) / n <= most) ?? 1000;
  const labels = [];
  for (let at = Math.ceil(low / gap) * gap + 0; at <= high; at += gap) labels.push([at, power(at)]);
  return labels;
}

// Each entry is a label and a colour; with no colour, the shades.
function showKey(id, entries) {
  const spans = entries.map(([label, colour]) => {
    const swatch = element("i");
    swatch.style.background = colour ?? `linear-gradient(to right, ${BLUES})`;
    swatch.className = colour ? "" : "ramp";
    const span = element("span", label);
    span.prepend(swatch);
    return span;
  });
  byId(id).replaceChildren(...spans);
}
