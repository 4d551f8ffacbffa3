// Which tensors the search box asks for.

// A tensor answers to its name, and to the same with its layer's whole path.
const aliases = tensors.map(({ name, role, layer, leaf }) => {
  const path = layer === null ? name : [role, data.layers[layer], leaf].filter(Boolean).join("/");
  return [name.toLowerCase(), path.toLowerCase()];
});
const roles = new Set(tensors.map(({ role }) => role));

// A glob covers a whole name or path, from the start of any of its parts.
function globPattern(glob) {
  const source = glob.replace(/\*+|\?|\[!?[\w-]+\]|[^\w\s]/gu, (token) => {
    if (token[0] === "*") return ".*";
    if (token === "?") return ".";
    if (token[0] === "[" && token.length > 1) return token.replace("!", "^");
    return `\\u{${token.codePointAt(0).toString(16)}}`;
  });
  try {
    return new RegExp(`(^|/)${source}($|/)`, "u");
  } catch {
    return null; // such as [9-0]
  }
}

function matchesOf(word) {
  const glob = /[*?[]/.test(word) ? globPattern(word) : null;
  const found = aliases.map((names) => names.some((name) => name.includes(word) || glob?.test(name)));
  const [first] = word.split("/");
  if (found.includes(true) || roles.has(first)) return found;
  // A run may know only the end of a path that a finding gives whole.
  const isEnd = (path) => path && word.endsWith(`/${path.toLowerCase()}`);
  return tensors.map(({ name, role, layer }) => isEnd(data.layers[layer]) || isEnd(name.slice(role.length + 1)));
}

// For each tensor, whether it has all the words.
function searched() {
  const words = state.search.toLowerCase().replace(/\s*\/\s*/g, "/").split(/\s+/).filter(Boolean);
  const matches = words.map(matchesOf);
  return tensors.map((_, number) => matches.every((found) => found[number]));
}

byId("search").addEventListener("input", (event) => update({ search: event.target.value }, "search"));
view(["search"], () => {
  if (byId("search").value !== state.search) byId("search").value = state.search;
});

for (const box of document.querySelectorAll(".fold")) {
  box.parentNode.hidden = data.folds.length === data.layers.length;
  box.addEventListener("change", () => update({ folded: box.checked }));
  view(["folded"], () => (box.checked = state.folded));
}
