// The graphs, as objects that refer to one another. Nothing here touches the page.

const data = JSON.parse(document.getElementById("data").textContent);

/** The nodes of the user's model. The last stands for what came from none. */
const sources = [...data.sources, { op: "(no node of the model)", name: "" }].map((source, number) => ({
  ...source,
  number,
  isSource: true,
  title: `${source.op} ${source.name}`.trim(),
}));

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function linkGraph({ key, title, values: records, outputs, meanings }) {
  const graph = { key, title, meanings: new Map(Object.entries(meanings)) };
  const values = records.map((record, number) => ({
    attributes: [],
    ...record,
    graph,
    number,
    users: [],
    outputs: [],
  }));
  for (const value of values) {
    value.results = value.results?.map((number) => values[number]) ?? [value];
    value.node = value.results[0];
    value.source = sources[value.source] ?? (value.counted ? sources.at(-1) : undefined);
    value.within &&= { node: values[value.within[0]], role: value.within[1] };
    value.kind = value.op === "broadcast" && !value.counted ? "broadcast of a constant" : value.op;
    value.operands = (value.operands ?? []).map(([role, operand]) =>
      typeof operand === "number" ? { role, value: values[operand] } : { role, literal: operand },
    );
    for (const { value: operand } of value.operands) {
      if (operand && operand.users.at(-1) !== value) operand.users.push(value);
    }
  }
  for (const [name, number] of outputs) values[number].outputs.push(name);
  const nodes = values.filter((value) => value.node === value);
  return Object.assign(graph, {
    values,
    nodes,
    operations: nodes.filter((node) => node.counted),
    inputs: nodes.filter((node) => node.op === "input" && !node.within),
    outputs: outputs.map(([name, number]) => ({ name, value: values[number] })),
    named: new Map(values.map((value) => [value.name, value])),
    bySource: groupBy(nodes, (node) => node.source),
  });
}

const graphs = data.graphs.map(linkGraph);
const graphOf = (key) => graphs.find((graph) => graph.key === key);
const lowered = graphOf("lowered");
const plain = graphOf("plain");

/** Marks the operations that only one of two graphs has for a source node, and returns those source nodes. */
function markChanges(before, after) {
  const signature = (node) => JSON.stringify([node.source.number, node.op, node.dtype, node.type, node.attributes]);
  const unmatched = groupBy(before.operations, signature);
  for (const node of after.operations) node.changed = !unmatched.get(signature(node))?.shift();
  for (const node of [...unmatched.values()].flat()) node.changed = true;
  for (const node of [...before.operations, ...after.operations]) node.source.changed ||= node.changed;
  return sources.filter((source) => source.changed);
}

const changedSources = plain ? markChanges(plain, lowered) : [];

const nodesOf = (source, graph) => graph.bySource.get(source) ?? [];
const sourceOf = (item) => (item?.isSource ? item : item?.node.source);

/** What stands in a graph for a source node, or for a value of any graph. */
function counterpart(item, graph) {
  if (item.graph === graph) return item;
  const keepsItsName = ["input", "weight"].includes(item.op) && !item.isSource && !item.within;
  if (keepsItsName) return graph.named.get(item.name);
  const nodes = nodesOf(sourceOf(item) ?? null, graph);
  return nodes.find((node) => node.backward === item.backward) ?? nodes[0];
}

/** `op=dot`, `plain op=erf` and `changed=Gelu` ask for a row of a table. Any other query is words to look for. */
function find(query) {
  const [, key = "lowered", kind] = query.match(/^(?:(read|plain) )?op=(.+)$/s) ?? [];
  if (kind) return graphOf(key)?.nodes.filter((node) => node.kind === kind) ?? [];
  const [, op] = query.match(/^changed=(.*)$/s) ?? [];
  if (op !== undefined) return changedSources.filter((source) => !op || source.op === op);

  const wanted = query.trim().toLowerCase();
  if (!wanted) return [];
  const words = wanted.split(/\s+/);
  const namesOf = (item) => [item.name, item.op, ...(item.outputs ?? [])].map((name) => name.toLowerCase());
  const mentions = (text) => words.every((word) => text.includes(word));
  const isExact = (item) => namesOf(item).includes(wanted);
  const isNamed = (item) => mentions(namesOf(item).join(" "));
  const isMentioned = (value) => mentions(`${value.statement ?? value.name} ${value.type}`.toLowerCase());
  const everything = [...sources.slice(0, -1), ...lowered.values];
  const earlier = graphs.filter((graph) => graph !== lowered).flatMap((graph) => graph.values);
  const tiers = [everything.filter(isExact), everything.filter(isNamed), lowered.values.filter(isMentioned)];
  const found = [...new Set(tiers.flat())];
  // What lowering has removed is still worth finding.
  return found.length ? found : earlier.filter(isNamed);
}
