// The lower side panel: all that is known of the selection, with a link for each thing that it names.

/** The reference's text, in which backticks mark code. */
function prose(text) {
  const pieces = text.split("`").map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
  return element("p", { className: "meaning" }, pieces);
}

/** The regions around a value, from the outermost in. */
function nesting({ within }) {
  if (!within) return [];
  const outer = nesting(within.node);
  return [
    ...outer,
    outer.length ? " › " : "",
    link(within.node, `${within.node.op} ${within.node.name}`),
    ` ${within.role}`,
  ];
}

function facts(value) {
  const { node } = value;
  const rows = [
    ["type", value.type],
    value.outputs.length > 0 && ["output as", value.outputs.map(shownName).join(", ")],
    value.results.length > 1 && ["result", `${value.results.indexOf(value) + 1} of ${value.results.length}`],
    node.source && [node.backward ? "gradient of" : "from", link(node.source)],
    node.within && ["inside", nesting(node)],
    node.changed && ["target", node.graph === lowered ? "brought this node" : "replaced this node"],
    value.elements && ["elements", value.elements],
  ];
  return table("facts", null, rows.filter(Boolean));
}

function operandRow({ role, value, literal }) {
  return value ? row(value, { remark: role }) : element("div", { className: "row" }, note(`${role} `), literal);
}

function regionParts(node) {
  if (!["if", "loop"].includes(node.op)) return [];
  const inside = node.graph.nodes.filter((other) => other.within?.node === node);
  return [...groupBy(inside, (other) => other.within.role)].map(([role, nodes]) =>
    part(`Region: ${role}`, list(nodes)),
  );
}

function describeValue(value) {
  const { node, graph, results, users } = value;
  const meaning = graph.meanings.get(node.op);
  return [
    element("h2", {}, shownName(value.name), " ", note(`${node.kind} · ${graph.title.toLowerCase()}`)),
    node.statement && element("pre", {}, node.statement),
    facts(value),
    node.attributes.length > 0 && part("Attributes", table("facts", null, node.attributes)),
    node.operands.length > 0 && part("Operands", list(node.operands, operandRow)),
    results.length > 1 &&
      part(
        "Results",
        list(results, (result) => row(result, { remark: `${results.indexOf(result) + 1}` })),
      ),
    part(
      results.length > 1 ? `Users of ${shownName(value.name)}` : "Users",
      users.length ? list(users) : note(value.outputs.length ? "None: it is an output." : "None."),
    ),
    ...regionParts(node),
    meaning && part(`What ${node.op.split(":")[0]} computes`, prose(meaning)),
  ];
}

function describeSource(source) {
  const statementRow = (node) => {
    const button = row(node);
    button.replaceChildren(node.statement);
    button.classList.add("wraps");
    return button;
  };
  const listing = (title, nodes) => {
    const count = counted(nodes.filter((node) => node.counted).length, "node");
    return part(
      [title, " ", note(count)],
      nodes.length ? list(nodes, statementRow) : note("It was folded, merged or not needed."),
    );
  };
  const listings = graphs.flatMap((graph) => {
    const directions = groupBy(nodesOf(source, graph), (node) => Boolean(node.backward));
    const gradient = directions.has(true) && listing(`${graph.title}: its gradient`, directions.get(true));
    return [listing(graph.title, directions.get(false) ?? []), gradient];
  });
  const remark = source.changed ? "changed by the target" : "node of the model";
  return [element("h2", {}, source.title, " ", note(remark)), ...listings];
}

function inspect(item) {
  const panel = byId("inspector");
  const hadFocus = panel.contains(document.activeElement);
  const hint =
    "Click a box for its operands, attributes and users, or a frame for what became of that node of the model.";
  const parts = !item ? [element("p", {}, note(hint))] : item.isSource ? describeSource(item) : describeValue(item);
  panel.replaceChildren(...parts.filter(Boolean));
  panel.scrollTop = 0;
  document.body.classList.toggle("unselected", !item);
  if (hadFocus) panel.focus();
}
