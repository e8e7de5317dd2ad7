// The keyboard. The help in `page.html` lists these keys.

/** In pixels. */
const PAN_STEP = 80;

/** Steps to a neighbour of the selection. Where there is no value to start from, it selects one. */
function walk(neighboursOf) {
  const { graph } = active;
  const start = selection && counterpart(selection, graph);
  const neighbours =
    start && start === selection ? neighboursOf(start).filter(Boolean) : [start ?? graph.inputs[0] ?? graph.nodes[0]];
  const next = neighbours.includes(previous) ? previous : neighbours[0];
  if (next) select(next, { step: true });
}

const operandsOf = (value) => (value.node === value ? value.operands.map((operand) => operand.value) : [value.node]);
const usersOf = (value) => [...value.users, ...(value.node === value ? value.results.slice(1) : [])];

/** The node after or before a value in the text form, weights and constants aside. */
function nextNode(value, step) {
  const { values } = value.graph;
  const isPassedOver = (other) => other.node !== other || ["const", "weight"].includes(other.op);
  let number = value.number + step;
  while (values[number] && isPassedOver(values[number])) number += step;
  return values[number];
}

function nextMatch(step) {
  const match = finder.beside(selection, step);
  if (match) select(match, { step: true });
}

function nextGraph() {
  const pane = panes[(panes.indexOf(active) + 1) % panes.length];
  const value = selection && !selection.isSource ? counterpart(selection, pane.graph) : undefined;
  select(value ?? sourceOf(selection) ?? selection, { pane });
  focusGraph();
}

function focusSearch() {
  byId("search").focus();
  byId("search").select();
}

const KEYS_ANYWHERE = {
  "/": focusSearch,
  "?": () => byId("help").showModal(),
  "+": () => active.viewport.zoom(ZOOM_STEP),
  "=": () => active.viewport.zoom(ZOOM_STEP),
  "-": () => active.viewport.zoom(1 / ZOOM_STEP),
  0: () => active.viewport.actualSize(),
  f: () => active.viewport.fit(),
  w: () => active.viewport.fitWidth(),
  g: nextGraph,
  n: () => nextMatch(1),
  p: () => nextMatch(-1),
  Escape: focusGraph,
};

const KEYS_IN_GRAPH = {
  ...KEYS_ANYWHERE,
  ArrowUp: () => walk(operandsOf),
  ArrowDown: () => walk(usersOf),
  ArrowLeft: () => walk((value) => [nextNode(value, -1)]),
  ArrowRight: () => walk((value) => [nextNode(value, 1)]),
  "Shift+ArrowUp": () => active.viewport.pan(0, -PAN_STEP),
  "Shift+ArrowDown": () => active.viewport.pan(0, PAN_STEP),
  "Shift+ArrowLeft": () => active.viewport.pan(-PAN_STEP, 0),
  "Shift+ArrowRight": () => active.viewport.pan(PAN_STEP, 0),
  Enter: () => byId("inspector").focus(),
  Escape: () => (selection ? select(undefined) : search("")),
};

const KEYS_IN_SEARCH = {
  Enter: () => nextMatch(1),
  "Shift+Enter": () => nextMatch(-1),
  Escape: focusGraph,
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || byId("help").open) return;
  const pressesButton = event.key === "Enter" && event.target.matches("button");
  const isInGraph = !event.target.closest("aside") && !pressesButton;
  const keys = event.target === byId("search") ? KEYS_IN_SEARCH : isInGraph ? KEYS_IN_GRAPH : KEYS_ANYWHERE;
  const action = (event.shiftKey && keys[`Shift+${event.key}`]) || keys[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
