/** @file The "shelf" mode of the Try page, which compares two images of one shelf. */

import { callApi } from "../api.js";
import { openCameraDialog } from "../camera.js";
import { createElement, createIcon, setChildren } from "../dom.js";
import { parseBox, renderImageFrame } from "../geometry.js";
import { encodeBase64, listenForFiles, loadImageFile, releaseImage, renderFilePicker } from "../images.js";
import { renderButton, renderError, renderHint, renderName, showError } from "../ui.js";
import { renderPriceLinks, renderReviewStatus, renderTotals } from "./bill.js";
import { renderBoundingBox } from "./prediction.js";

/** @import {LoadedImage} from "../images.js" */

const SLOT_TITLES = ["Before", "After"];

/** The image of each slot. It is module state, so that it is kept across modes and pages. @type {Array<LoadedImage | undefined>} */
const images = [undefined, undefined];

/**
 * Return the classes that were taken or put back, or nothing if there are none.
 * @param {string} title
 * @param {Api.ClassCount[]} classCounts
 * @param {Api.Totals | undefined} totals
 */
function renderChangeList(title, classCounts, totals) {
  if (!totals?.count) return null;
  const rows = classCounts.map(({ label, count, total_price: price }) =>
    createElement(
      "div.list-item",
      null,
      createElement("b", null, `${count} ×`),
      createElement("span.list-item-text", null, renderName(label)),
      createElement("span.price", null, price),
    ),
  );
  return createElement(
    "section",
    { "aria-label": title },
    createElement("h3", null, title),
    rows,
    renderTotals(totals),
  );
}

/** @param {Api.DiffShelvesResponse} diff */
function renderShelfDiff(diff) {
  const lists = [
    renderChangeList("Removed", diff.removed, diff.removed_totals),
    renderChangeList("Added", diff.added, diff.added_totals),
  ];
  return createElement(
    "div.card.stack.bill",
    null,
    renderReviewStatus(diff, { REVIEW_REASON_MISSING_PRICE: renderPriceLinks([...diff.removed, ...diff.added]) }),
    lists.some(Boolean) ? lists : renderHint("No item was found to be removed or added."),
  );
}

/**
 * Return the view, and the function that compares its images again.
 * @param {object} options
 * @param {() => string} options.getMenu
 * @param {AbortSignal} options.signal
 */
export function createShelfView({ getMenu, signal }) {
  const viewers = SLOT_TITLES.map(() => createElement("div.viewer"));
  const resultSection = createElement("section.stack", { "aria-label": "Result" });
  let latestRequestNumber = 0;

  /** Show the images, with the boxes of `changes`. @param {Api.ShelfChanges} [changes] */
  function showImages(changes) {
    for (const [slot, image] of images.entries()) {
      const items = (slot ? changes?.added : changes?.removed) ?? [];
      const boxElements =
        image && items.map((item) => renderBoundingBox(item, parseBox(item.box), image, slot ? "+" : "−"));
      setChildren(
        viewers[slot],
        image
          ? renderImageFrame(image, `The shelf ${SLOT_TITLES[slot].toLowerCase()}`, boxElements)
          : renderHint("No photo yet"),
      );
    }
  }

  async function compareImages() {
    const requestNumber = ++latestRequestNumber;
    const [before, after] = images;
    showImages();
    if (!before || !after) {
      return void setChildren(
        resultSection,
        renderHint("Photograph the shelf, take or add an item, and photograph it again from the same position."),
      );
    }
    setChildren(resultSection, createElement("div.card.skeleton", { role: "status" }, "Comparing…"));
    try {
      const body = { before: await encodeBase64(before.blob), after: await encodeBase64(after.blob), menu: getMenu() };
      const diff = await callApi("DiffShelves", body);
      if (requestNumber !== latestRequestNumber) return;
      showImages(diff.shelves[0]);
      setChildren(
        resultSection,
        renderShelfDiff(diff),
        renderButton("", "Use After as the next Before", startNextComparison),
      );
    } catch (error) {
      if (requestNumber === latestRequestNumber)
        setChildren(resultSection, renderError(error), renderButton("", "Try again", compareImages));
    }
  }

  function startNextComparison() {
    releaseImage(images.shift());
    images.push(undefined);
    compareImages();
  }

  /** @param {number} slot @param {LoadedImage} image */
  function setImage(slot, image) {
    releaseImage(images[slot]);
    images[slot] = image;
  }

  /** Load `files` into the slots from `firstSlot` on, and compare. @param {number} firstSlot @param {File[]} files */
  async function loadFiles(firstSlot, files) {
    for (const [offset, file] of files.slice(0, images.length - firstSlot).entries()) {
      const viewer = viewers[firstSlot + offset];
      viewer.ariaBusy = "true";
      const image = await loadImageFile(file, file.name).catch(showError);
      viewer.ariaBusy = "false";
      if (image) setImage(firstSlot + offset, image);
    }
    compareImages();
  }

  const slots = SLOT_TITLES.map((title, slot) => {
    const takePhoto = () =>
      openCameraDialog({
        title: `The shelf ${title.toLowerCase()}`,
        signal,
        guideImage: slot ? images[0] : undefined,
        onFrame(frame) {
          setImage(slot, frame);
          compareImages();
          return null;
        },
      });
    const sources = createElement(
      "div.image-sources",
      null,
      renderButton("", [createIcon("camera"), "Camera"], takePhoto, { "aria-label": `${title}: camera` }),
      renderFilePicker("File", (files) => loadFiles(slot, files), { accessibleName: `${title}: file` }),
    );
    return createElement(
      "section.stack",
      { "aria-label": title },
      createElement("h3", null, title),
      viewers[slot],
      sources,
    );
  });
  listenForFiles((files) => loadFiles(images[0] && files.length === 1 ? 1 : 0, files), signal);
  compareImages();
  return {
    view: createElement("div.columns", null, createElement("div.card.shelf-slots", null, slots), resultSection),
    classifyAgain: compareImages,
  };
}
