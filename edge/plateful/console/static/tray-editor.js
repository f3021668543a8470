/** @file The dialog in which every item of a tray gets a box and a label. */

import { ConsoleError, callApi } from "./api.js";
import { BoxCanvas } from "./box-canvas.js";
import { BACKGROUND_LABEL, openClassPicker } from "./class-list.js";
import { createElement, setChildren } from "./dom.js";
import { parseBox, renderCropPreview } from "./geometry.js";
import { encodeBase64 } from "./images.js";
import { formatCount } from "./text.js";
import { openDialog, renderButton, renderHint, renderName } from "./ui.js";

/** @import {Box, DisplayedImage} from "./geometry.js" */
/**
 * @typedef {object} TrayItem
 * @property {Box} box
 * @property {string} label Empty until it is labelled.
 * @property {string[]} [suggestions] Likely labels. Unset until the box has been classified.
 */

/**
 * Return the items of a bill, for the editor.
 * @param {Api.ClassifyItemsResponse} bill
 * @returns {TrayItem[]}
 */
export const toTrayItems = (bill) =>
  bill.items.map(({ box, label = "", candidates }) => ({
    box: parseBox(box),
    label,
    suggestions: candidates.map((candidate) => candidate.label),
  }));

/**
 * Return `items` with only the fields that the API takes.
 * @param {readonly TrayItem[]} items
 */
export const toLabelledBoxes = (items) => items.map(({ label, box }) => ({ label, box }));

/**
 * Open the tray editor, and return its dialog.
 * @param {object} options
 * @param {string} options.title
 * @param {DisplayedImage & {blob?: Blob}} options.image With `blob`, a new box gets suggestions.
 * @param {TrayItem[]} options.items
 * @param {string} options.submitText
 * @param {(items: TrayItem[]) => unknown} options.onSubmit Gets labelled items. Unless it throws, the dialog closes.
 * @param {(items: TrayItem[]) => void} [options.onEdit] Is called after each edit, to store it.
 * @param {number} [options.selectedIndex]
 * @param {string[]} [options.recentLabels] Are offered for every box, as they may not be classes yet.
 * @param {Content} [options.notice]
 */
export function openTrayEditor({
  title,
  image,
  items,
  submitText,
  onSubmit,
  onEdit,
  selectedIndex = -1,
  recentLabels = [],
  notice,
}) {
  /** @type {{items: TrayItem[], selectedIndex: number}[]} */
  const undoStack = [];
  const offeredLabels = new Set(recentLabels);
  /** @type {Map<Box, Promise<string[]>>} */
  const suggestionRequests = new Map();
  /** @type {Box | undefined} The box whose label buttons are shown. */
  let displayedBox;

  const canvas = new BoxCanvas(image, {
    onSelect: selectItem,
    onEdit: setBox,
    onDelete: deleteItem,
    onEnter: () => items[selectedIndex] && pickLabel(),
  });
  const summary = renderButton("text-button.item-count", "", () => selectItem(-1), { title: "List the items" });
  const itemHeader = createElement("div.list-item");
  const labelButtons = createElement("div.label-buttons");
  const undoButton = renderButton("text-button", "Undo", undoEdit, { "aria-label": "Undo the last edit" });

  /**
   * Make an edit that can be undone.
   * @param {TrayItem[]} newItems
   * @param {number} newIndex
   */
  function applyEdit(newItems, newIndex) {
    undoStack.push({ items, selectedIndex });
    items = newItems;
    dialog.querySelector(".dialog-errors")?.replaceChildren();
    onEdit?.(items);
    selectItem(newIndex);
  }

  function undoEdit() {
    const state = undoStack.pop();
    if (!state) return;
    items = state.items;
    onEdit?.(items);
    selectItem(state.selectedIndex);
  }

  /**
   * @param {number} index -1 adds a box.
   * @param {Box} box
   */
  function setBox(index, box) {
    const item = items[index];
    if (item) applyEdit(items.with(index, { ...item, box }), index);
    else applyEdit([...items, { box, label: "" }], items.length);
  }

  /** @param {number} index */
  function deleteItem(index) {
    applyEdit(items.toSpliced(index, 1), -1);
    canvas.element.focus({ preventScroll: true });
  }

  /** @param {string} label */
  function setLabel(label) {
    const item = items[selectedIndex];
    if (item && item.label !== label) applyEdit(items.with(selectedIndex, { ...item, label }), selectedIndex);
  }

  function pickLabel() {
    return openClassPicker({
      title: `What is in box ${selectedIndex + 1}?`,
      excludedLabel: BACKGROUND_LABEL,
      allowNewClass: true,
      onSelect(label) {
        offeredLabels.add(label.trim());
        displayedBox = undefined;
        setLabel(label.trim());
      },
    });
  }

  /**
   * Return the likely labels of `item`; none if the device cannot classify it.
   * @param {TrayItem} item
   */
  async function getSuggestions({ box, suggestions }) {
    if (suggestions || !image.blob) return suggestions ?? [];
    const request =
      suggestionRequests.get(box) ??
      encodeBase64(image.blob)
        .then((data) => callApi("Classify", { image: { data, box }, menu: "*" }))
        .then(({ candidates }) => candidates.map(({ label }) => label))
        .catch(() => []);
    suggestionRequests.set(box, request);
    return request;
  }

  /**
   * Show a button for each likely label of `item`. They stay in order while it is selected.
   * @param {TrayItem} item
   */
  async function showLabelButtons(item) {
    if (displayedBox !== item.box) {
      displayedBox = item.box;
      const otherButton = renderButton("", "Other…", pickLabel);
      setChildren(labelButtons, otherButton);
      const suggestions = await getSuggestions(item);
      if (displayedBox !== item.box) return;
      const labels = [...new Set([item.label, ...suggestions, ...offeredLabels])].filter(Boolean);
      otherButton.after(
        ...labels.map((label) => renderButton("", renderName(label), () => setLabel(label), { value: label })),
      );
    }
    for (const button of labelButtons.querySelectorAll("button[value]")) {
      button.setAttribute("aria-pressed", `${button.getAttribute("value") === items[selectedIndex]?.label}`);
    }
  }

  /**
   * Select a box, and show the current state.
   * @param {number} index
   */
  function selectItem(index) {
    selectedIndex = index;
    canvas.showBoxes(items, index);
    summary.textContent = formatCount(items.length, "item");
    undoButton.disabled = undoStack.length === 0;
    submitButton.textContent = items.length ? submitText : "The tray is empty";
    const item = items[index];
    if (item) {
      const name = createElement(
        "span.list-item-text",
        null,
        createElement("b", null, `${index + 1}. `, renderName(item.label || "What is it?")),
      );
      const deleteButton = renderButton("text-button.text-danger", "Delete", () => deleteItem(index), {
        "aria-label": "Delete the box",
      });
      setChildren(itemHeader, renderCropPreview(image, item.box), name, deleteButton);
      showLabelButtons(item);
    } else {
      displayedBox = undefined;
      setChildren(
        itemHeader,
        renderHint("Every food needs a box. Drag across a food to add one. Tap a box to label, resize or delete it."),
      );
      setChildren(labelButtons, items.map(renderItemButton));
    }
  }

  /** @param {TrayItem} item @param {number} index */
  function renderItemButton({ label }, index) {
    const badge = createElement(label ? "b.badge" : "b.badge.unknown", null, `${index + 1}`);
    return renderButton("", [badge, " ", renderName(label || "No label")], () => selectItem(index));
  }

  async function submitItems() {
    if (items.some(({ label }) => !label)) {
      selectItem(items.findIndex(({ label }) => !label));
      throw new ConsoleError(
        "UNLABELLED_BOX",
        `box ${selectedIndex + 1} has no label. Label it, or delete it if it is not food`,
      );
    }
    // An edit during the request would be neither sent nor kept.
    editor.inert = true;
    try {
      await onSubmit(items);
    } finally {
      editor.inert = false;
    }
  }

  const toolbar = createElement(
    "div.editor-toolbar",
    null,
    renderButton("text-button", "Add box", () => setBox(-1, canvas.createCentralBox())),
    renderButton("text-button", "Zoom", () => canvas.cycleZoom()),
    undoButton,
    summary,
  );
  const editor = createElement("div.tray-editor", null, canvas.element, toolbar, itemHeader, labelButtons);
  const dialog = openDialog({
    title,
    isWide: true,
    body: [notice, editor],
    submitText,
    cancelText: onEdit ? "Later" : "Cancel",
    onSubmit: submitItems,
  });
  const submitButton = /** @type {HTMLElement} */ (dialog.querySelector("button.primary"));
  selectItem(selectedIndex);
  return dialog;
}
