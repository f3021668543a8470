/** @file The dialog in which one box is drawn around the food of an image. */

import { BoxCanvas } from "./box-canvas.js";
import { createElement } from "./dom.js";
import { openDialog, renderButton, renderHint } from "./ui.js";

/** @import {Box, DisplayedImage} from "./geometry.js" */

/**
 * Open the box editor.
 * @param {DisplayedImage} image
 * @param {Box | undefined} initialBox
 * @param {(box: Box | undefined) => void} onSubmit
 */
export function openBoxEditor(image, initialBox, onSubmit) {
  let box = initialBox;
  const canvas = new BoxCanvas(image, {
    onSelect() {},
    onEdit: (_index, newBox) => setBox(newBox),
    onDelete: () => setBox(undefined),
    onEnter: () => canvas.element.closest("form")?.requestSubmit(),
  });

  /** @param {Box | undefined} newBox */
  function setBox(newBox) {
    box = newBox;
    canvas.showBoxes(box ? [{ box, label: "the food" }] : [], box ? 0 : -1);
  }

  setBox(box);
  canvas.element.classList.add("single-box");
  const hint = renderHint(
    "Drag across the food.",
    createElement("span.desktop-hint", null, " Arrow keys move the box, and with Shift resize it."),
  );
  const clearButton = renderButton("text-button", "No box", () => setBox(undefined));
  openDialog({
    title: "Draw a box",
    isWide: true,
    body: [canvas.element, createElement("div.row.justify-between", null, hint, clearButton)],
    submitText: "Done",
    onSubmit: () => onSubmit(box),
  });
}
