// The table of tensors. It is one tab stop; the arrow keys move within it.

const shareOf = (field) => (tensor) => (tensor.size ? tensor[field] / tensor.size : null);
const ifRecorded = (field) => (tensor) => (tensor.dtype ? tensor[field] : null);
const brief = (value) => rounded(value, 3);
const OUTCOMES = [...HARMS, "safe", "in range", "noise"];

function outcomeColumn(bits, role, harmClass) {
  return {
    get title() {
      return `at scale ${power(bits())} (${role ?? (bits() === data.bits.best ? "advised" : "tried")})`;
    },
    value: (t) => (outcomeAt(bits(), t) ? OUTCOMES.indexOf(outcomeAt(bits(), t)) : null),
    text: (at) => OUTCOMES[at],
    rises: true,
    mark: (at) => at < HARMS.length && harmClass,
    followsScale: !role,
    isOptional: true,
    isWide: true,
  };
}

const TRIED_COLUMN = outcomeColumn(() => state.bits, null, "bad");

// `value` is what a column sorts by, or null. `rises` is its first direction.
const TABLE_COLUMNS = [
  { title: "tensor", value: (t) => t.name, text: String, rises: true },
  { title: "layer order", value: (t) => t.layer, text: (layer) => whole(layer + 1), rises: true, hint: (t) => data.layers[t.layer] },
  {
    title: "first inf/NaN",
    value: (t) => t.harmStep ?? (t.nonfinite_steps ? Number.MAX_VALUE : null),
    text: (step, t) => (t.harmStep === null ? "routine" : `step ${whole(step)}`),
    rises: true,
    mark: (_, t) => t.harmStep !== null && "harm",
  },
  outcomeColumn(() => data.bits.used, "in use", "bad-in-use"),
  TRIED_COLUMN,
  { title: "zeros", value: shareOf("zeros"), text: percent },
  { title: "subnormal", value: shareOf("subnormal"), text: percent },
  { title: "underflow", value: shareOf("underflow"), text: percent },
  { title: "overflow", value: shareOf("overflow"), text: percent },
  { title: "error", value: (t) => t.error, text: percent, isOptional: true },
  { title: "max |x|", value: ifRecorded("max_abs"), text: brief },
  { title: "last norm", value: (t) => t.norm, text: brief, isOptional: true },
  { title: "update/weight", value: (t) => t.update_ratio, text: brief, isOptional: true },
  { title: "values", value: ifRecorded("values"), text: whole },
  { title: "lost at tried scale", value: lostAtScale, text: percent, followsScale: true },
].filter(({ isOptional, value }) => !isOptional || tensors.some((tensor) => value(tensor) !== null));

const table = byId("tensors");
const collator = new Intl.Collator("en", { numeric: true });
const foldOf = new Map(data.folds.flatMap(({ layers }, fold) => layers.map((layer) => [layer, fold])));

function sortByColumn(column) {
  const { rises = false } = TABLE_COLUMNS[column];
  const isSorted = state.sort?.column === column;
  // A third click goes back to the order of risk.
  update({ sort: isSorted && state.sort.rises !== rises ? null : { column, rises: isSorted ? !rises : rises } });
}

async function goToHarmed() {
  await update({ sort: { column: TABLE_COLUMNS.indexOf(TRIED_COLUMN), rises: true }, search: "" });
  byId("table-frame").scrollTop = 0;
  byId("tensor-list").scrollIntoView();
}

const headers = TABLE_COLUMNS.map(({ title, isWide }, column) => {
  const header = table.tHead.rows[0].appendChild(element("th", title));
  Object.assign(header, { tabIndex: -1, className: isWide ? "wide" : "" });
  header.addEventListener("click", () => sortByColumn(column));
  return header;
});

const tableRows = tensors.map((tensor, number) => {
  const row = Object.assign(element("tr"), { tabIndex: -1 });
  TABLE_COLUMNS.forEach((column) => fillCell(row.insertCell(), column, tensor));
  // A narrow column breaks a name after a slash.
  row.cells[0].replaceChildren(...tensor.name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]));
  row.addEventListener("click", () => goToTensor(number));
  return row;
});

function fillCell(cell, { value, text, mark, hint }, tensor) {
  const own = value(tensor);
  cell.textContent = own === null ? "–" : text(own, tensor);
  cell.className = (own !== null && mark?.(own, tensor)) || "";
  if (hint && own !== null) cell.title = hint(tensor);
}

function sortedTensors() {
  const byRisk = [...new Set([...(data.findings[state.finding]?.tensors ?? []), ...tensors.keys()])];
  if (!state.sort) return byRisk;
  const values = tensors.map(TABLE_COLUMNS[state.sort.column].value);
  return byRisk.sort((one, other) => {
    const [a, b] = [values[one], values[other]];
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (state.sort.rises ? 1 : -1);
  });
}

// Folded, one row stands for the same tensor in every repeat of a block: the first that either scale
// harms, so that no mark is hidden, or else the first.
function groupsOf(numbers) {
  const groups = new Map();
  for (const number of numbers) {
    const { role, layer, leaf } = tensors[number];
    const key = state.folded && layer !== null ? JSON.stringify([role, foldOf.get(layer), leaf]) : number;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(number);
  }
  const harmedAt = (bits, group) => group.find((number) => HARMS.includes(outcomeAt(bits, tensors[number])));
  return new Map([...groups.values()].map((group) => [harmedAt(state.bits, group) ?? harmedAt(data.bits.used, group) ?? group[0], group.length]));
}

function arrangeRows() {
  const isFound = searched();
  const found = sortedTensors().filter((number) => isFound[number]);
  const groups = groupsOf(found);
  const rows = found.filter((number) => groups.has(number)).map((number) => {
    const { dataset } = tableRows[number].cells[0];
    if (groups.get(number) > 1) dataset.repeats = groups.get(number);
    else delete dataset.repeats;
    return tableRows[number];
  });
  const body = table.tBodies[0];
  if (rows.length !== body.rows.length || rows.some((row, at) => row !== body.rows[at])) body.replaceChildren(...rows);
  headers.forEach((header, column) => {
    if (state.sort?.column === column) header.ariaSort = state.sort.rises ? "ascending" : "descending";
    else header.removeAttribute("aria-sort");
  });
  const order = state.sort ? "" : ", most at risk first";
  byId("count").textContent = found.length
    ? `${whole(found.length)} of ${whole(tensors.length)}${order}. Click a row for its history.`
    : "No tensor matches.";
  placeTabStop();
}

function placeTabStop() {
  const candidates = [document.activeElement, tableRows[state.tensor], table.tBodies[0].rows[0], headers[0]];
  const stop = candidates.find((candidate) => candidate && table.contains(candidate));
  for (const item of [...headers, ...tableRows]) item.tabIndex = item === stop ? 0 : -1;
}

// Unlike scrollIntoView, it leaves the page where it is.
function revealRow(row) {
  if (!row?.isConnected) return;
  const frame = byId("table-frame");
  const [lowest, highest] = [row.offsetTop + row.offsetHeight - frame.clientHeight, row.offsetTop - table.tHead.offsetHeight];
  frame.scrollTop = clamp(frame.scrollTop, lowest, highest);
}

function moveInTable(event) {
  const [from, rows] = [event.target, [...table.tBodies[0].rows]];
  const [row, column] = [rows.indexOf(from), headers.indexOf(from)];
  const rowAt = (at) => rows[clamp(at, 0, rows.length - 1)];
  const moves =
    row < 0
      ? { ArrowLeft: headers[column - 1], ArrowRight: headers[column + 1], ArrowDown: rows[0] }
      : { ArrowUp: rows[row - 1] ?? headers[0], ArrowDown: rowAt(row + 1), PageUp: rowAt(row - 10), PageDown: rowAt(row + 10), Home: rows[0], End: rows.at(-1) };
  if (event.key === "Enter" || event.key === " ") from.click();
  else if (moves[event.key] && !event.altKey) moves[event.key].focus();
  else return;
  event.preventDefault();
}

table.addEventListener("keydown", moveInTable);
table.addEventListener("focusin", placeTabStop);
view(["bits"], () => {
  TABLE_COLUMNS.forEach((column, at) => {
    if (!column.followsScale) return;
    headers[at].textContent = column.title;
    tensors.forEach((tensor, number) => fillCell(tableRows[number].cells[at], column, tensor));
  });
});
view(["bits", "sort", "search", "folded", "finding"], arrangeRows);
view(["tensor"], () => {
  tableRows.forEach((row, number) => (row.ariaSelected = number === state.tensor));
  placeTabStop();
  revealRow(tableRows[state.tensor]);
});
view(["sort", "search", "folded", "finding"], () => (byId("table-frame").scrollTop = 0));
