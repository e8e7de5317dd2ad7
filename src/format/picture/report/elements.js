// Building blocks of the side panels. Names come from the model, so they only ever become text nodes.

const byId = (id) => document.getElementById(id);

/** How many rows of a long list are made at a time. */
const BATCH = 100;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const note = (...children) => element("span", { className: "note" }, ...children);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const shownName = (name) => name || '""';

/** A button that asks the page to `choose` an item, or to run a `query`. */
function request(type, detail, className, ...children) {
  const onclick = (event) =>
    document.dispatchEvent(new CustomEvent(type, { detail: { ...detail, byPointer: event.detail > 0 } }));
  return element("button", { className, onclick }, ...children);
}

const link = (item, text) => request("choose", { item }, "link", text ?? item.title ?? shownName(item.name));
const queryLink = (query, text) => request("query", { query }, "link", text);

/** One line of a list, for a value or a source node. */
function row(item, { name = item.name, remark } = {}) {
  const parts = item.isSource
    ? [element("b", {}, item.op), " ", item.name]
    : [element("b", {}, shownName(name)), ` ${item.node.kind} `, note(item.type)];
  const button = request("choose", { item }, "row", remark && note(`${remark} `), parts);
  button.title = item.title ?? item.node.statement ?? item.name;
  button.classList.toggle("wraps", Boolean(item.isSource));
  button.classList.toggle("changed", Boolean(item.changed));
  button.classList.toggle("backward", Boolean(item.backward));
  return button;
}

/** A list that grows on demand. `rowAt` makes it as long as it takes. */
function list(items, makeRow = (item) => row(item)) {
  const rows = element("div", {});
  const rowAt = (index) => {
    const end = Math.min(items.length, (Math.floor(index / BATCH) + 1) * BATCH);
    for (const item of items.slice(rows.children.length, end)) rows.append(makeRow(item));
    more.hidden = rows.children.length === items.length;
    more.textContent = `${items.length - rows.children.length} more…`;
    return rows.children[index];
  };
  const more = element("button", { className: "link", onclick: () => rowAt(rows.children.length).focus() });
  rowAt(0);
  return Object.assign(element("div", {}, rows, more), { rowAt });
}

function table(className, heads, rows) {
  const line = (tag, cells) =>
    element(
      "tr",
      {},
      cells.map((cell) => element(tag, {}, cell)),
    );
  return element(
    "table",
    { className },
    heads && line("th", heads),
    rows.map((cells) => line("td", cells)),
  );
}

const part = (title, ...children) => element("section", {}, element("h3", {}, title), ...children);

/** Lets the up and down arrows walk over a panel's controls. */
function walkWithArrows(panel) {
  panel.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    const stops = [...panel.querySelectorAll("input, button:not(#clear), summary")].filter((stop) =>
      stop.checkVisibility(),
    );
    stops[stops.indexOf(document.activeElement) + step]?.focus();
    event.preventDefault();
  });
}
