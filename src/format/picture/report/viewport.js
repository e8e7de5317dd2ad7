// Panning and zooming. The browser scrolls; a margin of half the window lets any point reach the middle.

const MAX_SCALE = 4;
/** Below this, text is too small to read, and drawing it is most of the work. */
const LEGIBLE_SCALE = 0.3;
/** Below this, so are the boxes. */
const DISTANT_SCALE = 0.1;
/** The least scale at which a graph opens, and to which a double click zooms. */
const READING_SCALE = 0.85;
/** In pixels: the room around what is shown, and how far a press moves before it is a drag. */
const GUTTER = 16;
const DRAG_DISTANCE = 4;

class Viewport {
  /** The point of the sheet that is in the middle, and the scale. It is unset until the window has a size. */
  view;

  constructor(sheet, onZoom) {
    this.sheet = sheet;
    this.onZoom = onZoom;
    const pixels = ({ style }) => ["left", "top", "width", "height"].map((side) => parseFloat(style[side]) || 1);
    [, , this.width, this.height] = pixels(sheet);
    this.tiles = [...sheet.children].map((tile) => [tile, ...pixels(tile)]);
    this.space = element("div", { className: "space" }, sheet);
    this.window = element("div", { className: "window", tabIndex: 0 }, this.space);
    new ResizeObserver(() => this.refresh()).observe(this.window);
    this.window.addEventListener("scroll", () => this.followScroll());
    this.window.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.window.addEventListener("dblclick", (event) => this.zoom(Math.max(2, READING_SCALE / this.view.scale), event));
    this.space.addEventListener("pointerdown", (event) => this.drag(event));
  }

  get isVisible() {
    return this.window.clientWidth > 0;
  }

  get fittingScale() {
    const { clientWidth, clientHeight } = this.window;
    return Math.min(1, (clientWidth - GUTTER) / this.width, (clientHeight - GUTTER) / this.height);
  }

  refresh() {
    if (this.isVisible) this.show(this.view ?? this.opening());
  }

  /** The top of the first page. */
  opening() {
    const [, pageLeft = 0, , pageWidth = 1] = this.tiles[0] ?? [];
    const scale = Math.max(READING_SCALE, Math.min(1, (this.window.clientWidth - GUTTER) / pageWidth));
    const view = { x: pageLeft + pageWidth / 2, y: (this.window.clientHeight - GUTTER) / 2 / scale, scale };
    const first = this.sheet.querySelector("[data-source]");
    if (!first || pageWidth * scale <= this.window.clientWidth) return view;
    this.show(view);
    const { left, width } = this.placeOf(first);
    return { ...view, x: left + width / 2 };
  }

  show({ x, y, scale }) {
    const { clientWidth, clientHeight } = this.window;
    const within = (at, size) => Math.max(0, Math.min(size, at));
    this.view = { x: within(x, this.width), y: within(y, this.height), scale };
    this.space.style.width = `${this.width * scale + clientWidth}px`;
    this.space.style.height = `${this.height * scale + clientHeight}px`;
    this.sheet.style.transform = `translate(${clientWidth / 2}px, ${clientHeight / 2}px) scale(${scale})`;
    this.cull();
    this.sheet.classList.toggle("illegible", scale < LEGIBLE_SCALE);
    this.sheet.classList.toggle("distant", scale < DISTANT_SCALE);
    this.window.scrollTo(this.view.x * scale, this.view.y * scale);
    this.onZoom(scale);
  }

  followScroll() {
    if (!this.isVisible || !this.view) return;
    const { x, y, scale } = this.view;
    // Scrolling rounds to pixels, which from far away is a long way.
    const follow = (at, scrolled) => (Math.abs(at * scale - scrolled) > 1 ? scrolled / scale : at);
    this.view = { x: follow(x, this.window.scrollLeft), y: follow(y, this.window.scrollTop), scale };
    this.cull();
  }

  /** The browser skips tiles that are out of sight by itself, but after a zoom it first draws them all once more. */
  cull() {
    const { x, y, scale } = this.view;
    const [across, down] = [this.window.clientWidth / scale, this.window.clientHeight / scale];
    for (const [tile, left, top, width, height] of this.tiles) {
      tile.classList.toggle(
        "away",
        left > x + across || left + width < x - across || top > y + down || top + height < y - down,
      );
    }
  }

  /** How far a point of the screen is from the middle of the window. */
  offsetOf(clientX, clientY) {
    const { left, top } = this.window.getBoundingClientRect();
    return [clientX - left - this.window.clientWidth / 2, clientY - top - this.window.clientHeight / 2];
  }

  /** Where an element is on the sheet. */
  placeOf(target) {
    const { left, top, width, height } = target.getBoundingClientRect();
    const origin = this.sheet.getBoundingClientRect();
    const { scale } = this.view;
    return {
      left: (left - origin.left) / scale,
      top: (top - origin.top) / scale,
      width: width / scale,
      height: height / scale,
    };
  }

  pan(right, down) {
    const { x, y, scale } = this.view;
    this.show({ x: x + right / scale, y: y + down / scale, scale });
  }

  /** What is under the pointer, or else in the middle, stays where it is. */
  zoom(factor, pointer) {
    const { x, y, scale: old } = this.view;
    const scale = Math.min(MAX_SCALE, Math.max(Math.min(old, this.fittingScale / 2), old * factor));
    const [right, down] = pointer ? this.offsetOf(pointer.clientX, pointer.clientY) : [0, 0];
    this.show({ x: x + right / old - right / scale, y: y + down / old - down / scale, scale });
  }

  actualSize() {
    this.show({ ...this.view, scale: 1 });
  }

  fit() {
    this.show({ x: this.width / 2, y: this.height / 2, scale: this.fittingScale });
  }

  fitWidth() {
    this.show({
      x: this.width / 2,
      y: this.view.y,
      scale: Math.min(1, (this.window.clientWidth - GUTTER) / this.width),
    });
  }

  /** Moves only if it must. `surroundings` come along where they fit. */
  reveal(target, surroundings) {
    this.refresh();
    if (this.view.scale < LEGIBLE_SCALE) this.actualSize();
    const { x, y, scale } = this.view;
    const own = this.placeOf(target);
    const around = this.placeOf(surroundings);
    const along = (middle, room, whole, start, size) => {
      const reach = (room / 2 - GUTTER) / scale;
      const span = around[size] <= 2 * reach ? around : own;
      const isInSight = span[start] >= middle - reach && span[start] + span[size] <= middle + reach;
      if (isInSight) return middle;
      return whole <= 2 * reach ? whole / 2 : Math.max(reach, Math.min(whole - reach, span[start] + span[size] / 2));
    };
    this.show({
      x: along(x, this.window.clientWidth, this.width, "left", "width"),
      y: along(y, this.window.clientHeight, this.height, "top", "height"),
      scale,
    });
  }

  wheel(event) {
    // A pinch on a touchpad comes as Ctrl with the wheel, in small steps.
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.zoom(Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 100), event);
  }

  drag(press) {
    if (press.pointerType === "touch" || press.button > 1) return;
    const { x, y, scale } = this.view;
    const ended = new AbortController();
    const move = (event) => {
      const [right, down] = [event.clientX - press.clientX, event.clientY - press.clientY];
      if (Math.hypot(right, down) < DRAG_DISTANCE && !this.space.hasPointerCapture(press.pointerId)) return;
      // The click that ends the drag then goes to the space, and selects nothing.
      this.space.setPointerCapture(press.pointerId);
      this.show({ x: x - right / scale, y: y - down / scale, scale });
    };
    addEventListener("pointermove", move, { signal: ended.signal });
    for (const end of ["pointerup", "pointercancel"])
      addEventListener(end, () => ended.abort(), { signal: ended.signal });
  }
}
