/** @file Toasts: at most one success and one error. They outlive navigation, and cover no focused control. */

import { createElement, createIcon, getStaticElement } from "./dom.js";
import { restoreFocus } from "./focus.js";

/** A toast has no timeout. After this long, a click outside it dismisses it. A heuristic. */
const MIN_DISPLAY_MS = 6000;

const toastContainer = getStaticElement("#toast");
let displayTime = 0;
/** Whether the next Tab moves to the toast, as if it followed the focused control. */
let isNextTabStop = false;
/** Whether the focus entered the toast that way, and so returns to that control. */
let shouldReturnFocus = false;

/** Remove the toasts of `severity`, by default all. @param {"success" | "error"} [severity] */
export function clearToasts(severity) {
  for (const toast of toastContainer.querySelectorAll(severity ? `.${severity}` : ":scope > div")) toast.remove();
}

/**
 * Show a toast in place of the one with the same `severity`.
 * @param {"success" | "error"} severity
 * @param {Content} content
 * @param {Content} [actionButton]
 */
export function showToast(severity, content, actionButton) {
  const dismissButton = createElement(
    "button.text-button",
    { type: "button", "aria-label": "Dismiss", onclick: () => clearToasts(severity) },
    createIcon("close"),
  );
  clearToasts(severity);
  toastContainer.append(
    createElement(`div.${severity}`, null, createElement("span", null, content), actionButton, dismissButton),
  );
  displayTime = performance.now();
  isNextTabStop = Boolean(actionButton);
  shouldReturnFocus = false;
}

addEventListener("writestart", () => clearToasts());

addEventListener(
  "click",
  ({ target }) => {
    if (target instanceof Node && toastContainer.contains(target)) return;
    isNextTabStop = false;
    if (performance.now() - displayTime > MIN_DISPLAY_MS) clearToasts();
  },
  { capture: true },
);

addEventListener("keydown", (event) => {
  const buttons = [...toastContainer.querySelectorAll("button")];
  if (!buttons.length || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") return clearToasts();
  const entersToast = isNextTabStop && !event.shiftKey;
  isNextTabStop = false;
  if (event.key !== "Tab") return;
  const leavesToast = shouldReturnFocus && event.target === buttons.at(event.shiftKey ? 0 : -1);
  if (!entersToast && !leavesToast) return;
  event.preventDefault();
  shouldReturnFocus = entersToast;
  if (leavesToast) restoreFocus();
  else buttons[0].focus();
});

// base.css lifts the action bars and pads the page by this height.
new ResizeObserver(() => {
  const { top, height } = toastContainer.getBoundingClientRect();
  document.documentElement.style.setProperty("--toast-height", `${height && height + 10}px`);
  const controlBottom = document.querySelector("main :is(button, input):focus")?.getBoundingClientRect().bottom ?? 0;
  if (height && controlBottom > top && controlBottom < innerHeight) scrollBy(0, controlBottom - top + 10);
}).observe(toastContainer);
