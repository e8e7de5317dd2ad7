// The page's state: what is selected, searched for and shown. It lives in the address, so it survives a reload.

/** Here there is room for one graph only, as in `page.css`. */
const narrow = matchMedia("(max-width: 900px)");

const finder = new Finder();
const panes = graphs.map((graph) => {
  const pane = new Pane(graph, (item, isFar) => select(item, { pane, stay: !isFar }));
  pane.tab = element("button", { onclick: () => toggle(pane) }, graph.title);
  pane.section.addEventListener("focusin", () => activate(pane));
  byId("panes").append(pane.section);
  byId("tabs").append(pane.tab);
  return pane;
});
const paneOf = (key) => panes.find((pane) => pane.graph.key === key);

let selection;
/** The selection before, to which the opposite arrow key leads back. */
let previous;
/** The pane that keys go to, and the panes that a wide window shows. */
let active = paneOf("lowered");
let shown = new Set();

function arrange() {
  for (const pane of panes) {
    const isVisible = narrow.matches ? pane === active : shown.has(pane);
    const appears = isVisible && pane.section.hidden;
    pane.section.hidden = !isVisible;
    pane.section.classList.toggle("active", pane === active);
    pane.tab.ariaPressed = String(isVisible);
    if (appears) pane.reveal(selection);
  }
  for (const pane of panes) pane.viewport.refresh();
}

function activate(pane) {
  active = pane;
  if (!narrow.matches) shown.add(pane);
  arrange();
}

function toggle(pane) {
  const hides = !narrow.matches && shown.size > 1 && shown.delete(pane);
  activate(!hides ? pane : shown.has(active) ? active : [...shown].at(-1));
  writeAddress("replaceState");
}

const focusGraph = () => active.viewport.window.focus({ preventScroll: true });

function showSelection(item, still) {
  [previous, selection] = [selection, item];
  for (const pane of panes) {
    pane.markSelection(item);
    if (pane !== still) pane.reveal(item);
  }
  finder.markSelection(item);
  inspect(item);
}

/** With `stay`, the pane does not move. A `step` of a walk leaves no entry in the history. */
function select(item, { pane = paneOf(item?.graph?.key) ?? active, stay = false, step = false } = {}) {
  const followsFocus = active.section.contains(document.activeElement);
  const isNew = item !== selection;
  activate(pane);
  showSelection(item, stay && pane);
  if (followsFocus) focusGraph();
  writeAddress(isNew && !step ? "pushState" : "replaceState");
}

function showSearch(query) {
  finder.search(query);
  finder.markSelection(selection);
  for (const pane of panes) pane.markFound(finder.matches);
}

function search(query) {
  showSearch(query);
  writeAddress("replaceState");
}

function writeAddress(method) {
  const address = new URLSearchParams({ show: [...shown].map((pane) => pane.graph.key).join(" ") });
  address.set("graph", active.graph.key);
  if (selection?.isSource) address.set("node", selection.number);
  else if (selection) address.set(selection.graph.key, selection.name);
  if (finder.query) address.set("find", finder.query);
  history[method](null, "", `#${address}`);
}

/** The file may have been written anew since, so whatever it no longer has is passed over. */
function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  const value = graphs.map((graph) => graph.named.get(address.get(graph.key))).find(Boolean);
  const listed = (address.get("show") ?? "read lowered").split(" ");
  shown = new Set(listed.map(paneOf).filter(Boolean));
  activate(paneOf(address.get("graph")) ?? paneOf(value?.graph.key) ?? paneOf("lowered"));
  showSearch(address.get("find") ?? "");
  showSelection(value ?? sources[Number(address.get("node") ?? NaN)]);
}

/** Where each pane looks is kept beside the address, and holds only for the same address and the same pictures. */
function keepViews() {
  const stamp = () => JSON.stringify([location.href, panes.map(({ viewport }) => [viewport.width, viewport.height])]);
  try {
    const kept = JSON.parse(sessionStorage.getItem("unfuse"));
    if (kept?.stamp === stamp())
      panes.forEach(({ viewport }, index) => (viewport.view = kept.views[index] ?? undefined));
    const views = () => panes.map(({ viewport }) => viewport.view);
    addEventListener("pagehide", () =>
      sessionStorage.setItem("unfuse", JSON.stringify({ stamp: stamp(), views: views() })),
    );
  } catch {
    // A browser may deny storage to a file. The selection is then in sight all the same.
  }
  arrange();
}

document.addEventListener("choose", ({ detail }) => {
  select(detail.item);
  if (detail.byPointer) focusGraph();
});
document.addEventListener("query", ({ detail }) => {
  search(detail.query);
  select(finder.matches[0]);
  finder.list.rowAt(0).focus();
});
byId("search").addEventListener("input", (event) => search(event.target.value));
byId("clear").addEventListener("click", () => {
  search("");
  byId("search").focus();
});
byId("open-help").addEventListener("click", () => byId("help").showModal());
narrow.addEventListener("change", () => activate(active));
addEventListener("popstate", readAddress);
walkWithArrows(byId("inspector"));
readAddress();
keepViews();
focusGraph();
