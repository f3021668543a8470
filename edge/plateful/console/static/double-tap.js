/** @file Drops the second click of a double tap if it lands on another control, as after a row has moved. */

/** The limits of a double tap, for browsers that do not count taps in `event.detail`. Heuristics. */
const [MAX_INTERVAL_MS, MAX_DISTANCE_PX] = [350, 24];

let isTouch = false;
/** @type {{event: MouseEvent, control: Element | null} | undefined} */
let previousClick;

/**
 * Return whether `event` is the second click of a double tap.
 * @param {MouseEvent} event
 * @param {MouseEvent} first
 */
const isSecondClick = (event, first) =>
  event.detail > 1 ||
  (isTouch &&
    event.timeStamp - first.timeStamp < MAX_INTERVAL_MS &&
    Math.hypot(event.clientX - first.clientX, event.clientY - first.clientY) < MAX_DISTANCE_PX);

addEventListener("pointerdown", ({ pointerType }) => (isTouch = pointerType === "touch"), { capture: true });

addEventListener(
  "click",
  (event) => {
    if (!event.detail) return; // It is from the keyboard or a script.
    const control = event.target instanceof Element ? event.target.closest("button, a") : null;
    if (control && previousClick && control !== previousClick.control && isSecondClick(event, previousClick.event)) {
      event.preventDefault();
      event.stopImmediatePropagation();
    } else previousClick = { event, control };
  },
  { capture: true },
);
