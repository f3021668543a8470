/** @file An image on which boxes are drawn, selected, moved and resized, by touch, mouse or keyboard. */

import { createElement, setChildren } from "./dom.js";
import { computeBoxStyle, renderImageFrame, setAspectRatio } from "./geometry.js";
import { renderName } from "./ui.js";

/** @import {Box, DisplayedImage} from "./geometry.js" */
/** @typedef {{box: Box, label: string}} LabelledBox */
/** @typedef {[number, number]} Point */
/**
 * @typedef {object} Drag
 * @property {Point} start In image pixels.
 * @property {number} index Of the box under the pointer, or -1 to draw one.
 * @property {Point} [anchor] The corner that stays fixed. Without one, the box is moved.
 * @property {Box} [box] The current result; unset until the pointer has left `TAP_RADIUS`.
 */

/** @type {Record<string, Point>} */
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
/** The distance of one key press, as a fraction of the image's width or height. */
const KEY_STEP_FRACTION = 0.025;
/** The minimum side of a box, as a fraction of the image's: about half of a detector cell. */
const MIN_SIDE_FRACTION = 0.02;
/** `MIN_BOX_PIXELS` of limits.py. */
const MIN_SIDE_PIXELS = 4;
/** In CSS pixels: the movement of a tap, and half of the touch target of WCAG 2.5.5. */
const TAP_RADIUS = 8;
const HANDLE_RADIUS = 22;
const MAX_ZOOM = 4;

/** @type {(value: number, min: number, max: number) => number} */
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
/** @type {(box: Box, point: Point) => boolean} */
const containsPoint = ([left, top, right, bottom], [x, y]) => x >= left && x <= right && y >= top && y <= bottom;
/** @type {(box: Box) => number} */
const computeArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);
/** @type {(first: Point, second: Point) => number} */
const computeDistance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0);
/** @type {(first: Point, second: Point) => Box} */
const createBox = ([x0, y0], [x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];

/** The view of a list of boxes. It reports each edit, and its owner applies it by calling `showBoxes`. */
export class BoxCanvas {
  #image;
  #callbacks;
  #frame;
  #boxLayer = createElement("div.overlay");
  #drawnBox = createElement("div.bounding-box.selected", { hidden: true });
  /** @type {readonly LabelledBox[]} */
  #items = [];
  #selectedIndex = -1;
  #zoom = 1;
  /** @type {Drag | undefined} */
  #drag;
  /** @type {Map<number, Point>} The client position of each pointer that is down. */
  #pointers = new Map();

  /**
   * @param {DisplayedImage} image
   * @param {object} callbacks An index of -1 is no box.
   * @param {(index: number) => void} callbacks.onSelect
   * @param {(index: number, box: Box) => void} callbacks.onEdit With -1, `box` is new.
   * @param {(index: number) => void} callbacks.onDelete
   * @param {() => void} callbacks.onEnter
   */
  constructor(image, callbacks) {
    this.#image = image;
    this.#callbacks = callbacks;
    this.#frame = renderImageFrame(image, "", [this.#boxLayer, this.#drawnBox]);
    this.element = createElement(
      "div.box-canvas",
      {
        tabIndex: 0,
        role: "application",
        "aria-label": "Photo. Arrow keys move the box, and with Shift resize it",
        onpointerdown: (event) => this.#handlePointerDown(event),
        onpointermove: (event) => this.#handlePointerMove(event),
        onpointerup: (event) => this.#handlePointerEnd(event),
        onpointercancel: (event) => this.#handlePointerEnd(event),
        onkeydown: (event) => this.#handleKey(event),
      },
      this.#frame,
    );
    setAspectRatio(this.element, image);
  }

  /**
   * Show `items`. Their elements are reused, so that one keeps the focus.
   * @param {readonly LabelledBox[]} items
   * @param {number} selectedIndex
   */
  showBoxes(items, selectedIndex) {
    this.#items = items;
    this.#selectedIndex = selectedIndex;
    const elements = this.#boxLayer.children;
    while (elements.length > items.length) this.#boxLayer.lastChild?.remove();
    for (const [index, { box, label }] of items.entries()) {
      const onfocus = () => this.#callbacks.onSelect(index);
      const element = /** @type {HTMLElement} */ (
        elements[index] ?? this.#boxLayer.appendChild(createElement("button", { type: "button", onfocus }))
      );
      element.className = `bounding-box${label ? "" : " unknown"}${index === selectedIndex ? " selected" : ""}`;
      element.setAttribute("aria-label", `Box ${index + 1}: ${label || "no label"}`);
      Object.assign(element.style, computeBoxStyle(box, this.#image));
      const number = createElement("b.box-number", null, `${index + 1}`);
      setChildren(element, createElement("span.box-label", null, number, renderName(label || "?")));
    }
    this.#drawnBox.hidden = true;
  }

  /** Return a box in the middle of the visible part of the image. */
  createCentralBox() {
    const { left, top, width, height } = this.element.getBoundingClientRect();
    /** @param {number} fraction */
    const getPoint = (fraction) => this.#toImagePoint([left + fraction * width, top + fraction * height]);
    return /** @type {Box} */ (createBox(getPoint(0.35), getPoint(0.65)).map(Math.round));
  }

  /** Double the zoom, or reset it at its maximum, and center the selected box. */
  cycleZoom() {
    this.#setZoom(this.#zoom < MAX_ZOOM ? 2 * this.#zoom : 1);
    const { width, height } = this.#image;
    const [left, top, right, bottom] = this.#items[this.#selectedIndex]?.box ?? [0, 0, width, height];
    const bounds = this.element.getBoundingClientRect();
    this.#scrollPointTo(
      [(left + right) / 2, (top + bottom) / 2],
      [bounds.x + bounds.width / 2, bounds.y + bounds.height / 2],
    );
  }

  /** @param {number} zoom */
  #setZoom(zoom) {
    this.#zoom = clamp(zoom, 1, MAX_ZOOM);
    this.#frame.style.width = `${100 * this.#zoom}%`;
  }

  /** CSS pixels for each image pixel. */
  get #scale() {
    return this.#frame.getBoundingClientRect().width / this.#image.width;
  }

  /**
   * Return a client position in image pixels, clamped to the image.
   * @param {Point} position
   * @returns {Point}
   */
  #toImagePoint([x, y]) {
    const { left, top } = this.#frame.getBoundingClientRect();
    return [
      clamp((x - left) / this.#scale, 0, this.#image.width),
      clamp((y - top) / this.#scale, 0, this.#image.height),
    ];
  }

  /**
   * Scroll so that `imagePoint` is at the client `position`.
   * @param {Point} imagePoint
   * @param {Point} position
   */
  #scrollPointTo(imagePoint, [x, y]) {
    const { left, top } = this.#frame.getBoundingClientRect();
    this.element.scrollBy(left + imagePoint[0] * this.#scale - x, top + imagePoint[1] * this.#scale - y);
  }

  /**
   * Return the indices of the boxes at `point`, smallest first.
   * @param {Point} point
   */
  #findBoxesAt(point) {
    const entries = [...this.#items.entries()].filter(([, { box }]) => containsPoint(box, point));
    return entries.sort(([, a], [, b]) => computeArea(a.box) - computeArea(b.box)).map(([index]) => index);
  }

  /**
   * Return the corner opposite the selected box's handle at `point`, if there is one. The middle is no handle.
   * @param {Point} point
   * @returns {Point | undefined}
   */
  #findResizeAnchor(point) {
    const selectedItem = this.#items[this.#selectedIndex];
    if (!selectedItem) return;
    const [left, top, right, bottom] = selectedItem.box;
    /** @type {Point} */
    const center = [(left + right) / 2, (top + bottom) / 2];
    const [nearX, farX] = /** @type {Point} */ (point[0] < center[0] ? [left, right] : [right, left]);
    const [nearY, farY] = /** @type {Point} */ (point[1] < center[1] ? [top, bottom] : [bottom, top]);
    const maxDistance = Math.min(HANDLE_RADIUS / this.#scale, computeDistance(point, center));
    return computeDistance(point, [nearX, nearY]) < maxDistance ? [farX, farY] : undefined;
  }

  /**
   * Return `box` moved by an offset, as far as it stays in the image.
   * @param {Box} box
   * @param {Point} offset
   * @returns {Box}
   */
  #translateBox([left, top, right, bottom], [x, y]) {
    const [dx, dy] = [clamp(x, -left, this.#image.width - right), clamp(y, -top, this.#image.height - bottom)];
    return [left + dx, top + dy, right + dx, bottom + dy];
  }

  /**
   * Report `box` in whole pixels, unless it is too small.
   * @param {number} index
   * @param {Box} box
   */
  #submitEdit(index, box) {
    const [left, top, right, bottom] = /** @type {Box} */ (box.map(Math.round));
    const { width, height } = this.#image;
    const minSide = Math.max(MIN_SIDE_PIXELS, MIN_SIDE_FRACTION * Math.min(width, height));
    if (Math.min(right - left, bottom - top) >= minSide) this.#callbacks.onEdit(index, [left, top, right, bottom]);
  }

  /** @param {PointerEvent} event */
  #handlePointerDown(event) {
    if (event.button) return;
    this.element.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, [event.clientX, event.clientY]);
    if (this.#pointers.size > 1) {
      this.#drag = undefined; // A second finger starts a pinch.
      return this.showBoxes(this.#items, this.#selectedIndex);
    }
    const start = this.#toImagePoint([event.clientX, event.clientY]);
    const anchor = this.#findResizeAnchor(start);
    const indices = this.#findBoxesAt(start);
    const index = anchor || indices.includes(this.#selectedIndex) ? this.#selectedIndex : (indices[0] ?? -1);
    this.#drag = { start, index, anchor: index < 0 ? start : anchor };
  }

  /** @param {PointerEvent} event */
  #handlePointerMove({ pointerId, clientX, clientY }) {
    const previousPosition = this.#pointers.get(pointerId);
    if (!previousPosition) return;
    this.#pointers.set(pointerId, [clientX, clientY]);
    const otherPosition = [...this.#pointers].find(([id]) => id !== pointerId)?.[1];
    if (otherPosition) return this.#applyPinch(otherPosition, previousPosition, [clientX, clientY]);
    const drag = this.#drag;
    const point = this.#toImagePoint([clientX, clientY]);
    if (!drag || (!drag.box && computeDistance(point, drag.start) * this.#scale < TAP_RADIUS)) return;
    const item = this.#items[drag.index];
    drag.box =
      item && !drag.anchor
        ? this.#translateBox(item.box, [point[0] - drag.start[0], point[1] - drag.start[1]])
        : createBox(drag.anchor ?? drag.start, point);
    const element = /** @type {HTMLElement} */ (this.#boxLayer.children[drag.index] ?? this.#drawnBox);
    element.hidden = false;
    Object.assign(element.style, computeBoxStyle(drag.box, this.#image));
  }

  /**
   * Zoom and pan for one finger's movement from `start` to `end`, while the other rests at `fixed`.
   * @param {Point} fixed
   * @param {Point} start
   * @param {Point} end
   */
  #applyPinch(fixed, start, end) {
    const imagePoint = this.#toImagePoint([(fixed[0] + start[0]) / 2, (fixed[1] + start[1]) / 2]);
    this.#setZoom((this.#zoom * computeDistance(fixed, end)) / Math.max(computeDistance(fixed, start), 1));
    this.#scrollPointTo(imagePoint, [(fixed[0] + end[0]) / 2, (fixed[1] + end[1]) / 2]);
  }

  /** @param {PointerEvent} event */
  #handlePointerEnd({ pointerId, type }) {
    const drag = this.#drag;
    this.#pointers.delete(pointerId);
    this.#drag = undefined;
    this.showBoxes(this.#items, this.#selectedIndex);
    if (!drag || type === "pointercancel") return;
    if (drag.box) return this.#submitEdit(drag.index, drag.box);
    // Repeated taps cycle through boxes that overlap.
    const indices = this.#findBoxesAt(drag.start);
    this.#callbacks.onSelect(indices[(indices.indexOf(this.#selectedIndex) + 1) % indices.length] ?? -1);
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const direction = ARROW_DIRECTIONS[event.key];
    if (!direction && !["Enter", "Delete", "Backspace"].includes(event.key)) return;
    event.preventDefault();
    const index = this.#selectedIndex;
    const box = this.#items[index]?.box;
    if (event.key === "Enter") return this.#callbacks.onEnter();
    if (!direction) return box && this.#callbacks.onDelete(index);
    if (!box) return this.#submitEdit(-1, this.createCentralBox());
    const { width, height } = this.#image;
    const [dx, dy] = [direction[0] * KEY_STEP_FRACTION * width, direction[1] * KEY_STEP_FRACTION * height];
    const [left, top, right, bottom] = box;
    this.#submitEdit(
      index,
      event.shiftKey
        ? [left, top, Math.min(right + dx, width), Math.min(bottom + dy, height)]
        : this.#translateBox(box, [dx, dy]),
    );
  }
}
