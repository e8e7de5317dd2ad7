// One graph's picture: what a click in it means, and which of its boxes, frames and edges are marked.

const ZOOM_STEP = 1.25;

class Pane {
  /** The elements that have each class of mark. */
  marked = new Map();
  /** The group that was last shown. A weight has a box at each use, and the one in here is meant. */
  lastGroup;

  constructor(graph, onChoose) {
    const sheet = byId(`sheet-${graph.key}`);
    const indexed = (key) => groupBy(sheet.querySelectorAll(`[data-${key}]`), (found) => Number(found.dataset[key]));
    this.graph = graph;
    this.boxes = indexed("value");
    this.edges = indexed("edge");
    this.groups = indexed("source");
    this.regions = indexed("region");

    const control = (text, title, onclick) => element("button", { title, ariaLabel: title, onclick }, text);
    const percentage = control("", "Actual size (0)", () => this.viewport.actualSize());
    percentage.className = "percentage";
    this.viewport = new Viewport(sheet, (scale) => (percentage.textContent = `${Math.round(scale * 100) || "<1"}%`));
    this.viewport.window.ariaLabel = `${graph.title}: arrow keys move between nodes`;
    this.viewport.window.role = "application";
    const bar = element(
      "div",
      { className: "bar" },
      element(
        "h2",
        { title: "Constants and sizes are not counted" },
        graph.title,
        " ",
        note(counted(graph.operations.length, "node")),
      ),
      control("−", "Zoom out (-)", () => this.viewport.zoom(1 / ZOOM_STEP)),
      percentage,
      control("+", "Zoom in (+)", () => this.viewport.zoom(ZOOM_STEP)),
      control("Fit", "Fit all (f)", () => this.viewport.fit()),
    );
    this.section = element("section", { id: graph.key, className: "pane" }, bar, this.viewport.window);
    sheet.addEventListener("click", (event) => this.click(event.target, onChoose));
    this.mark("changed", [...graph.operations.filter((node) => node.changed), ...changedSources]);
  }

  click(target, onChoose) {
    const hit = target.closest("[data-value], [data-edge], [data-region], [data-source]");
    if (!hit) return;
    const { value, edge, region, source } = hit.dataset;
    this.lastGroup = hit.closest(".group");
    // A dashed box leads to the value that it names.
    onChoose(this.graph.values[value ?? edge ?? region] ?? sources[source], hit.matches(".far"));
  }

  elementsOf(item) {
    if (item.isSource) return this.groups.get(item.number) ?? [];
    return item.graph === this.graph ? (this.boxes.get(item.number) ?? []) : [];
  }

  mark(name, items) {
    this.setClass(
      name,
      items.flatMap((item) => this.elementsOf(item)),
    );
  }

  setClass(name, elements) {
    for (const old of this.marked.get(name) ?? []) old.classList.remove(name);
    for (const marked of elements) marked.classList.add(name);
    this.marked.set(name, elements);
  }

  markFound(items) {
    this.mark("found", items);
    // From far away, a box is too small to see.
    this.setClass(
      "holds-found",
      this.marked.get("found").map((found) => found.closest(".group")),
    );
  }

  markSelection(item) {
    const source = sourceOf(item);
    // In another graph a node is marked by its frame, but an input or a weight has none.
    const value = item && !item.isSource && (item.graph === this.graph || !source) && counterpart(item, this.graph);
    this.mark("chosen", [source, value].filter(Boolean));
    this.setClass("followed", value ? [...this.edgesAt(value), ...(this.regions.get(value.number) ?? [])] : []);
  }

  edgesAt(value) {
    const carrying = (carried) => this.edges.get(carried?.number) ?? [];
    const leadsHere = (edge) => edge.dataset.users.split(" ").includes(String(value.number));
    const incoming = value.operands.flatMap((operand) => carrying(operand.value)).filter(leadsHere);
    return [...incoming, ...(value.node === value ? value.results : [value]).flatMap(carrying)];
  }

  /** The box that defines a value. One that is not drawn is shown by its first user, or by the node around it. */
  boxOf(value) {
    const boxes = this.elementsOf(value).filter((box) => !box.matches(".far, .ending"));
    const nearby = value.users[0] ?? value.within?.node;
    return boxes.find((box) => box.parentNode === this.lastGroup) ?? boxes[0] ?? (nearby && this.boxOf(nearby));
  }

  reveal(item) {
    const value = item && this.viewport.isVisible && counterpart(item, this.graph);
    const box = value && this.boxOf(value);
    if (!box) return;
    this.lastGroup = box.parentNode;
    this.viewport.reveal(box.querySelector("rect"), box.parentNode);
  }
}
