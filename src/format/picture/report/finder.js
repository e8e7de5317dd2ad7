// The upper side panel: the matches of a search, or with no search an overview whose rows start one.

function needs() {
  const sorted = (nodes) => [...groupBy(nodes, (node) => node.kind)].sort(([a], [b]) => a.localeCompare(b));
  const dtypes = (nodes) => [...new Set(nodes.map((node) => node.dtype))].sort().join(" ");
  const rows = (nodes) =>
    sorted(nodes).map(([kind, nodes]) => [queryLink(`op=${kind}`, kind), dtypes(nodes), nodes.length]);
  const others = lowered.nodes.filter((node) => !node.counted && node.op !== "input");
  return [
    table(
      "counts operations",
      ["op", "dtypes", "nodes"],
      [...rows(lowered.operations), ["all", "", lowered.operations.length]],
    ),
    others.length > 0 && table("counts", ["not counted as nodes", "", ""], rows(others)),
  ];
}

/** The ops that some source nodes lost and gained, and those that only differ in type or attributes. */
function exchange(group) {
  const [before, after] = [plain, lowered].map((graph) => {
    const nodes = group.flatMap((source) => nodesOf(source, graph)).filter((node) => node.changed);
    return [...new Set(nodes.map((node) => node.kind))];
  });
  const line = (title, kinds) => kinds.length > 0 && element("div", {}, note(title), ` ${kinds.join(" ")}`);
  return [
    line(
      "lost",
      before.filter((kind) => !after.includes(kind)),
    ),
    line(
      "gained",
      after.filter((kind) => !before.includes(kind)),
    ),
    line(
      "altered",
      after.filter((kind) => before.includes(kind)),
    ),
  ];
}

function changes() {
  if (!changedSources.length) return [element("p", {}, "Nothing: the model lowers to the same nodes without it.")];
  const bySourceOp = [...groupBy(changedSources, (source) => source.op)];
  const sourceRows = bySourceOp.map(([op, group]) => [queryLink(`changed=${op}`, op), exchange(group), group.length]);
  const [before, after] = [plain, lowered].map((graph) => groupBy(graph.operations, (node) => node.kind));
  const count = (groups, kind) => groups.get(kind)?.length ?? 0;
  const differing = [...new Set([...before.keys(), ...after.keys()])].filter(
    (kind) => count(before, kind) !== count(after, kind),
  );
  const cell = (groups, kind, query) => (groups.has(kind) ? queryLink(query, String(count(groups, kind))) : 0);
  const byOp = differing
    .sort()
    .map((kind) => [kind, cell(before, kind, `plain op=${kind}`), cell(after, kind, `op=${kind}`)]);
  return [
    table(
      "counts",
      ["in the model", "its ops", "nodes"],
      [...sourceRows, [queryLink("changed=", "all"), "", changedSources.length]],
    ),
    byOp.length > 0 && table("counts pairs", ["op", "without", "with"], byOp),
  ];
}

function overview() {
  const folding = (id, title, open, ...children) =>
    element("details", { id, open }, element("summary", {}, title), ...children);
  const output = ({ name, value }) => row(value, { name });
  return [
    folding("inputs", counted(lowered.inputs.length, "input"), false, list(lowered.inputs)),
    folding("outputs", counted(lowered.outputs.length, "output"), false, list(lowered.outputs, output)),
    plain && folding("changes", "What the target changed", true, changes()),
    folding("needs", "What a back end needs", true, needs()),
  ].filter(Boolean);
}

class Finder {
  query = "";
  matches = [];

  constructor() {
    byId("overview").append(...overview());
    walkWithArrows(byId("finder"));
  }

  search(query) {
    this.query = query;
    this.matches = find(query);
    const remark = (item) => (item.isSource ? "model" : item.graph !== lowered && item.graph.title.toLowerCase());
    this.list = list(this.matches, (item) => row(item, { remark: remark(item) }));
    byId("matches").replaceChildren(this.list);
    byId("matches").scrollTop = 0;
    byId("finder").classList.toggle("searching", query !== "");
    if (byId("search").value !== query) byId("search").value = query;
  }

  markSelection(item) {
    const index = this.matches.indexOf(item);
    byId("matches").querySelector("[aria-current]")?.removeAttribute("aria-current");
    byId("count").textContent = this.query && `${index < 0 ? "" : `${index + 1} of `}${this.matches.length} found`;
    if (index < 0) return;
    this.list.rowAt(index).ariaCurrent = "true";
    this.list.rowAt(index).scrollIntoView({ block: "nearest" });
  }

  /** The match that is one step after or before an item, going round. */
  beside(item, step) {
    const index = this.matches.indexOf(item);
    return this.matches.at(index < 0 ? Math.min(step, 0) : (index + step) % this.matches.length);
  }
}
