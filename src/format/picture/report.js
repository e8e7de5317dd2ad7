"use strict";
const byId = (id) => document.getElementById(id);
const nodes = JSON.parse(byId("nodes").textContent);
const MAX_LISTED = 200;

// Names come from the model, so they only ever become text.
function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function reveal(pane, selector) {
  const group = byId(pane).querySelector(selector);
  const fits = group?.getBoundingClientRect().height < byId(pane).clientHeight;
  group?.scrollIntoView({ block: fits ? "center" : "start", inline: "center" });
}

function choose(index, clickedPane) {
  const node = nodes[index];
  const groups = `[data-source="${index}"]`;
  document.querySelectorAll(".chosen").forEach((group) => group.classList.remove("chosen"));
  document.querySelectorAll(groups).forEach((group) => group.classList.add("chosen"));
  ["source", "lowered"].filter((pane) => pane !== clickedPane).forEach((pane) => reveal(pane, groups));

  const listing = (kind, properties) => element("pre", node[kind].join("\n"), { className: kind, ...properties });
  const parts = [element("h2", `${node.op} ${node.name}`), listing("read")];
  parts.push(node.forward.length ? listing("forward") : element("p", "It left no primitive of its own."));
  if (node.backward.length) {
    parts.push(listing("backward", { title: "Click to go to its gradient", onclick: () => reveal("lowered", `.back${groups}`) }));
  }
  byId("detail").replaceChildren(...parts);
}

function search(query) {
  const wanted = query.trim().toLowerCase();
  const mentions = (...texts) => texts.some((text) => text.toLowerCase().includes(wanted));
  const named = (index) => mentions(nodes[index].name, nodes[index].op);
  const inside = (index) => ["read", "forward", "backward"].some((kind) => nodes[index][kind].some((line) => mentions(line)));
  const all = wanted ? [...nodes.keys()].filter((index) => nodes[index].read.length) : [];
  const found = [...all.filter(named), ...all.filter((index) => !named(index) && inside(index))];
  const shown = found.length > MAX_LISTED ? `, the first ${MAX_LISTED} shown` : "";
  byId("count").textContent = wanted ? `${found.length} found${shown}` : "";
  byId("matches").replaceChildren(...found.slice(0, MAX_LISTED).map((index) => {
    const item = element("li", "");
    item.append(element("button", `${nodes[index].op} ${nodes[index].name}`, { onclick: () => choose(index) }));
    return item;
  }));
}

for (const pane of ["source", "lowered"]) {
  byId(pane).onclick = (event) => {
    const group = event.target.closest("[data-source]");
    if (group) choose(Number(group.dataset.source), pane);
  };
}
byId("search").oninput = (event) => search(event.target.value);
byId("search").onkeydown = (event) => event.key === "Enter" && byId("matches").querySelector("button")?.click();
byId("zoom").oninput = (event) => document.body.style.setProperty("--zoom", event.target.value);
