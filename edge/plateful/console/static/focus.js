/** @file Keeps the focus in place when the focused control is removed, hidden or rendered again. */

const CONTROL_SELECTOR = "a[href], button, input, select, textarea, summary, [tabindex]";

/**
 * The last focused control outside the toasts, and each of its ancestors with the controls in it.
 * @type {{control: HTMLElement, ancestors: Array<[HTMLElement, HTMLElement[]]>} | undefined}
 */
let lastFocus;

/** Return whether `element` is displayed and enabled. @param {Element} element */
const canFocus = (element) => element.getClientRects().length > 0 && !element.matches(":disabled");

/** Return the controls in `container` that are not hidden, in tab order. @param {Element} container */
const listControls = (container) =>
  /** @type {HTMLElement[]} */ ([...container.querySelectorAll(CONTROL_SELECTOR)]).filter(
    (control) => !control.closest("[hidden]"),
  );

/** Return whether `element` would open a phone's keyboard. @param {Element} element */
const isTextInput = (element) => element.matches(":read-write");

/** Return a key that is equal for a control and its replacement. @param {Element} control */
const getControlKey = (control) =>
  control.tagName + (control.getAttribute("aria-label") ?? control.getAttribute("name") ?? control.textContent);

/** Focus the last focused control or, if it is gone, its replacement or its nearest neighbour. */
export function restoreFocus() {
  if (!lastFocus) return;
  const { control, ancestors } = lastFocus;
  if (canFocus(control)) return control.focus({ preventScroll: true });
  for (const [ancestor, previousControls] of ancestors) {
    if (!canFocus(ancestor) || ancestor === document.body) continue;
    const index = previousControls.indexOf(control);
    const neighbours = [...previousControls.slice(index), ...previousControls.slice(0, index).reverse()];
    const candidates = listControls(ancestor)
      .map((candidate, candidateIndex) => ({ candidate, distance: Math.abs(candidateIndex - index - 0.25) }))
      .sort((first, second) => first.distance - second.distance)
      .map(({ candidate }) => candidate);
    const key = getControlKey(control);
    const target =
      candidates.find((candidate) => getControlKey(candidate) === key && canFocus(candidate)) ??
      [...neighbours, ...candidates].find((candidate) => !isTextInput(candidate) && canFocus(candidate));
    if (!target) continue;
    target.focus({ preventScroll: true });
    if (control instanceof HTMLInputElement && target instanceof HTMLInputElement && target.selectionStart !== null)
      target.setSelectionRange(control.selectionStart, control.selectionEnd);
    return;
  }
  document.querySelector("main")?.focus({ preventScroll: true });
}

/** The value of `lastFocus` before each dialog opened. @type {WeakMap<Element, typeof lastFocus>} */
const focusBeforeDialog = new WeakMap();
/** @type {Element | undefined} */
let focusedElement;

addEventListener("focusin", ({ target: control }) => {
  if (!(control instanceof HTMLElement)) return;
  focusedElement = control;
  if (control.closest("#toast")) return;
  const dialog = control.closest("dialog");
  if (dialog && !focusBeforeDialog.has(dialog)) focusBeforeDialog.set(dialog, lastFocus);
  lastFocus = { control, ancestors: [] };
  for (let ancestor = control.parentElement; ancestor; ancestor = ancestor.parentElement)
    lastFocus.ancestors.push([ancestor, listControls(ancestor)]);
});

new MutationObserver(() => {
  const { activeElement, body } = document;
  if (!focusedElement || canFocus(focusedElement) || ![body, focusedElement, null].includes(activeElement)) return;
  const dialog = focusedElement.closest("dialog");
  if (dialog && !dialog.open) lastFocus = focusBeforeDialog.get(dialog);
  restoreFocus();
}).observe(document.body, { childList: true, subtree: true, attributeFilter: ["hidden", "disabled"] });
