// All that the reader has chosen. Every control and view is drawn from it, and it is kept in the
// browser's history, so after Back the controls match what is shown.

const leadingFinding = data.findings.find((finding) => finding.tensors.length || finding.step !== null);
const opening = {
  finding: data.findings.indexOf(leadingFinding),
  tensor: 0,
  step: leadingFinding?.step ?? null,
  range: wholeRun,
  search: "",
  folded: false,
  sort: null,
  bits: data.bits.best ?? data.bits.used,
};
const state = { ...opening, ...remembered() };
const views = [];

// A page that was written anew at the same path may be of another run.
function pageKey() {
  return [data.stepCount, tensors.length, byId("histories").textContent.length].join();
}

function remembered() {
  return history.state?.page === pageKey() ? history.state.state : null;
}

// `draw` is called at the start, and whenever one of `keys` changes. "width" is the window's.
function view(keys, draw) {
  views.push({ keys, draw });
}

function redraw(changed) {
  const stale = views.filter(({ keys }) => !changed || keys.some((key) => changed.includes(key)));
  return Promise.all(stale.map(({ draw }) => draw()));
}

function changedBy(changes) {
  return Object.keys(changes).filter((key) => JSON.stringify(changes[key]) !== JSON.stringify(state[key]));
}

// Browsers limit how often the history may be written, and a held key repeats faster than that.
let isKeyHeld = false;

function remember() {
  if (!isKeyHeld) history.replaceState({ page: pageKey(), state }, "");
}

function show(changes) {
  const changed = changedBy(changes);
  Object.assign(state, changes);
  remember();
  return redraw(changed);
}

let lastGesture = null;

// Back undoes it. Changes in a row with the same `gesture`, such as typing, are undone together.
function update(changes, gesture = null) {
  if (!changedBy(changes).length) return;
  if (!isKeyHeld && (gesture === null || gesture !== lastGesture)) history.pushState(null, "");
  lastGesture = gesture;
  return show(changes);
}

addEventListener("keydown", (event) => (isKeyHeld = event.repeat), true);
addEventListener("pointerdown", () => (isKeyHeld = false), true);
addEventListener("keyup", () => {
  isKeyHeld = false;
  remember();
});
// Following a link to a section makes an entry with no state, and changes nothing.
addEventListener("popstate", () => {
  lastGesture = null;
  show(remembered() ?? {});
});
