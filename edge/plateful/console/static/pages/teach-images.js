/** @file The images of a draft on the Teach page: their sources, their tiles and their editors. */

import { callApi } from "../api.js";
import { openBoxEditor } from "../box-editor.js";
import { openCameraDialog } from "../camera.js";
import { createElement, createIcon, setChildren } from "../dom.js";
import { addFiles } from "../draft-requests.js";
import { createDraftImage, getImageContent, updateDraft, updateDraftImage } from "../drafts.js";
import { renderCropPreview } from "../geometry.js";
import { encodeBase64, releaseImage, renderFilePicker } from "../images.js";
import { formatCount } from "../text.js";
import { openTrayEditor, toTrayItems } from "../tray-editor.js";
import { renderButton, renderHint, renderMessage, renderNotice } from "../ui.js";
import { RECOMMENDED_SAMPLE_COUNT } from "./learn-report.js";

/** @import {Draft, DraftImage} from "../drafts.js" */

/** The number of the newest photos that the camera dialog shows. */
const PREVIEW_COUNT = 5;

/**
 * Open the tray editor for `image`, with the detected boxes if it has none yet.
 * @param {Draft} draft
 * @param {DraftImage} image
 * @param {AbortSignal} signal
 */
export async function editTray(draft, image, signal) {
  const content = getImageContent(image);
  let { items } = image;
  let notice;
  try {
    items ??= toTrayItems(
      await callApi("ClassifyItems", { image: { data: await encodeBase64(content.blob) }, menu: "*" }),
    );
  } catch (error) {
    const cause = error instanceof Error ? error.message : `${error}`;
    notice = renderNotice("warning", "Detection failed, so draw every box. ", renderMessage(cause));
  }
  const index = draft.images.findIndex(({ id }) => id === image.id);
  if (signal.aborted || index < 0 || document.querySelector("dialog[open]")) return;
  openTrayEditor({
    title: `Tray ${index + 1} of ${draft.images.length}`,
    image: content,
    items: items ?? [],
    notice,
    recentLabels: draft.images.flatMap((other) => (other.isConfirmed && other.items) || []).map(({ label }) => label),
    submitText: "Done",
    onEdit: (items) => updateDraftImage(draft, image.id, { items, isConfirmed: false }),
    onSubmit: (items) => void updateDraftImage(draft, image.id, { items, isConfirmed: true }),
  });
}

/**
 * Return the tile of one image, with buttons that edit its boxes and remove it.
 * @param {Draft} draft
 * @param {DraftImage} image
 * @param {number} number
 * @param {AbortSignal} signal
 */
function renderTile(draft, image, number, signal) {
  const content = getImageContent(image);
  const removeImage = () => void updateDraft(draft, { images: draft.images.filter(({ id }) => id !== image.id) });
  const removeButton = renderButton("remove-button", createIcon("close"), removeImage, {
    "aria-label": image.width ? `Remove photo ${number}` : `Remove “${image.name}”`,
  });
  if (!image.width)
    return createElement("li.loading-tile", null, createElement("small.skeleton", null, image.name), removeButton);
  if (draft.mode === "tray") {
    const status = image.isConfirmed
      ? createElement("span.tray-status.success", null, formatCount(image.items?.length ?? 0, "item"))
      : createElement("span.tray-status.warning", null, "Check");
    const button = renderButton("tile", [renderCropPreview(content), status], () => editTray(draft, image, signal), {
      "aria-label": `Edit tray ${number}`,
    });
    return createElement("li", null, button, removeButton);
  }
  const indicator = createElement(
    image.box ? "span.box-indicator.active" : "span.box-indicator",
    null,
    createIcon("box"),
  );
  const editBox = () => openBoxEditor(content, image.box, (box) => updateDraftImage(draft, image.id, { box }));
  const button = renderButton("tile", [renderCropPreview(content, image.box), indicator], editBox, {
    "aria-label": `Draw a box on photo ${number}`,
  });
  return createElement("li", null, button, removeButton);
}

/** @param {Draft} draft */
function formatImageHint({ mode, images }) {
  if (mode === "tray")
    return images.length ? "Tap each tray to check its boxes." : "Photograph whole trays, as the kiosk sees them.";
  return images.length
    ? "Tap a photo to draw a box round the food."
    : `${RECOMMENDED_SAMPLE_COUNT} photos make a good start.`;
}

/**
 * Return the image area of the form, and the function that updates it.
 * @param {() => Draft} getDraft
 * @param {AbortSignal} signal
 */
export function createImageArea(getDraft, signal) {
  const tileGrid = createElement("ul.tile-grid", { "aria-label": "Photos to teach" });
  const hint = renderHint();
  /** @type {Map<string, HTMLElement>} By what each shows, so that a tile is not replaced during a tap. */
  let tiles = new Map();

  function takePhotos() {
    const draft = getDraft();
    return openCameraDialog({
      title: "Take photos",
      signal,
      onFrame(frame) {
        updateDraft(draft, { images: [...draft.images, createDraftImage(draft, frame)] });
        releaseImage(frame);
        const previews = draft.images.filter(({ width }) => width).slice(-PREVIEW_COUNT);
        return [
          createElement("span", null, formatCount(draft.images.length, "photo")),
          previews.map((image) => renderCropPreview(getImageContent(image))),
        ];
      },
    });
  }

  function updateImageArea() {
    const draft = getDraft();
    const previousTiles = tiles;
    tiles = new Map(
      draft.images.map((image, index) => {
        const key = JSON.stringify([draft.mode, index, image]);
        return [key, previousTiles.get(key) ?? renderTile(draft, image, index + 1, signal)];
      }),
    );
    for (const [key, tile] of previousTiles) if (!tiles.has(key)) tile.remove();
    for (const [index, tile] of [...tiles.values()].entries()) {
      if (!tile.parentNode) tileGrid.insertBefore(tile, tileGrid.children[index] ?? null);
    }
    setChildren(hint, formatImageHint(draft));
  }

  const sources = createElement(
    "div.image-sources",
    null,
    renderButton("", [createIcon("camera"), "Take photos"], takePhotos),
    renderFilePicker("Choose photos", (files) => addFiles(getDraft(), files), { multiple: true }),
  );
  const dropHint = createElement("p.muted.desktop-hint", null, "You can also drop or paste photos here.");
  return { imageArea: createElement("div.drop-zone.stack", null, sources, tileGrid, hint, dropHint), updateImageArea };
}
