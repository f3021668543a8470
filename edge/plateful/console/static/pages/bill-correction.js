/** @file The correction of a bill in the tray editor. Its edits are a draft until the device has saved them. */

import { createElement, setChildren } from "../dom.js";
import {
  clearDraft,
  createDraft,
  createDraftImage,
  draftEvents,
  getImageContent,
  listDrafts,
  updateDraft,
  updateDraftImage,
} from "../drafts.js";
import { renderCropPreview } from "../geometry.js";
import { encodeBase64 } from "../images.js";
import { openTrayEditor, toLabelledBoxes } from "../tray-editor.js";
import { applyChange, renderButton } from "../ui.js";

/** @import {Draft} from "../drafts.js" */
/** @import {LoadedImage} from "../images.js" */
/** @import {TrayItem} from "../tray-editor.js" */

/** The boxes that each image is taught with. @type {WeakMap<Blob, TrayItem[] | undefined>} */
const savedItems = new WeakMap();

const listCorrectionDrafts = () => listDrafts().filter(({ mode }) => mode === "correction");

/**
 * Open the tray editor on the latest boxes of `image`: unsaved, saved, or else `detectedItems`.
 * A save replaces the earlier corrections of the image.
 * @param {LoadedImage} image
 * @param {TrayItem[]} detectedItems
 * @param {number} detectionIndex The one to select, or -1.
 * @param {() => unknown} onChange Is called after the save, and after its undo.
 */
export function openBillCorrection(image, detectedItems, detectionIndex, onChange) {
  const { blob } = image;
  const draft =
    listCorrectionDrafts().find(({ images }) => getImageContent(images[0]).blob === blob) ?? createDraft("correction");
  const previousItems = savedItems.get(blob);
  const items = draft.images[0]?.items ?? previousItems ?? detectedItems;
  openTrayEditor({
    title: "Correct the bill",
    image,
    items,
    selectedIndex: detectionIndex < 0 ? -1 : findNearestItem(items, detectedItems[detectionIndex]),
    submitText: "Save the tray",
    onEdit(items) {
      if (draft.images.length) updateDraftImage(draft, draft.images[0].id, { items });
      else updateDraft(draft, { images: [{ ...createDraftImage(draft, image), items }] });
    },
    async onSubmit(items) {
      const payload = { data: await encodeBase64(blob), items: toLabelledBoxes(items) };
      await applyChange("Correct", { image: payload }, () => {
        savedItems.set(blob, previousItems);
        onChange();
      });
      savedItems.set(blob, items);
      clearDraft(draft);
      onChange();
    },
  });
}

/**
 * Return the index of the one of `items` whose box is most like that of `target`, or -1.
 * @param {TrayItem[]} items
 * @param {TrayItem} target
 */
function findNearestItem(items, target) {
  const distances = items.map(({ box }) => Math.hypot(...box.map((value, index) => value - target.box[index])));
  return distances.indexOf(Math.min(...distances));
}

/**
 * Return the list of unsaved corrections, which updates itself until `signal` aborts.
 * @param {(blob: Blob) => Promise<void>} onContinue
 * @param {AbortSignal} signal
 */
export function renderUnsavedCorrections(onContinue, signal) {
  const list = createElement("section.card.other-drafts", { "aria-label": "Corrections that are not saved" });

  /** @param {Draft} draft */
  function renderRow(draft) {
    const content = getImageContent(draft.images[0]);
    return createElement(
      "div.list-item",
      null,
      renderCropPreview(content),
      createElement("span.list-item-text", null, "Not saved"),
      renderButton("text-button", "Continue", () => onContinue(content.blob)),
      renderButton("text-button.text-danger", "Discard", () => clearDraft(draft)),
    );
  }

  function updateList() {
    const drafts = listCorrectionDrafts();
    list.hidden = drafts.length === 0;
    setChildren(list, drafts.map(renderRow));
  }

  draftEvents.addEventListener("change", updateList, { signal });
  updateList();
  return list;
}
