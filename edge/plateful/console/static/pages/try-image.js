/** @file The "dish" and "tray" modes of the Try page: one image or live camera frames, and their corrections. */

import { callApi } from "../api.js";
import { openBoxEditor } from "../box-editor.js";
import { openCamera } from "../camera.js";
import { createElement, createIcon, setChildren } from "../dom.js";
import { parseBox, renderImageFrame, setAspectRatio } from "../geometry.js";
import { encodeBase64, listenForFiles, loadImageFile, loadJpeg, releaseImage, renderFilePicker } from "../images.js";
import { formatClassUrl } from "../navigation.js";
import { toTrayItems } from "../tray-editor.js";
import { applyChange, renderButton, renderError, renderHint, renderName, renderNotice, showError } from "../ui.js";
import { renderBill } from "./bill.js";
import { openBillCorrection, renderUnsavedCorrections } from "./bill-correction.js";
import { createPredictionCard, renderBoundingBox } from "./prediction.js";

/** @import {Camera} from "../camera.js" */
/** @import {Box} from "../geometry.js" */
/** @import {LoadedImage} from "../images.js" */
/**
 * @typedef {LoadedImage & {box?: Box, correctedLabels?: Record<string, string | undefined>}} TriedImage
 * `correctedLabels` has what each of its boxes is taught as.
 */

/** The delay between live frames, which leaves most of the engine's time to the kiosk. */
const FRAME_DELAY_MS = 300;
/** How long a replaced frame's URL stays valid, so that its preview finishes loading. A heuristic. */
const RELEASE_DELAY_MS = 2000;

/** It is module state, so that it is kept across modes and pages. @type {TriedImage | undefined} */
let currentImage;
/** Corrections are sent in order, so that the last tap is the one that stays. */
let correctionQueue = Promise.resolve();

/** @param {TriedImage | undefined} image */
function setCurrentImage(image) {
  if (image !== currentImage) setTimeout(releaseImage, RELEASE_DELAY_MS, currentImage);
  currentImage = image;
}

/**
 * Teach `box` of `image` as `label`, in place of its earlier correction.
 * @param {TriedImage} image
 * @param {Box | undefined} box
 * @param {string} label
 * @param {() => void} onChange Is called after the correction, and after its undo.
 */
function submitCorrection(image, box, label, onChange) {
  const correction = correctionQueue.then(async () => {
    /** @param {string | undefined} newLabel */
    function recordLabel(newLabel) {
      image.correctedLabels = { ...image.correctedLabels, [`${box}`]: newLabel };
      onChange();
    }
    const previousLabel = image.correctedLabels?.[`${box}`];
    const payload = { data: await encodeBase64(image.blob), box };
    await applyChange("Correct", { label, image: payload }, () => recordLabel(previousLabel));
    recordLabel(label);
  });
  correctionQueue = correction.catch(() => {});
  return correction;
}

/**
 * Return a warning for each correction of `image` that one of `box` would not replace.
 * @param {TriedImage} image
 * @param {Box | undefined} box
 */
function renderOtherCorrections({ correctedLabels = {} }, box) {
  return Object.entries(correctedLabels).map(([boxKey, label]) => {
    if (!label || boxKey === `${box}`) return null;
    const link = createElement("a", { href: formatClassUrl(label) }, renderName(`“${label}”`));
    return renderNotice(
      "warning",
      "With another box, this photo is taught as ",
      link,
      ". If that is wrong, delete it there.",
    );
  });
}

/**
 * Return the view, and the function that classifies its image again. Its camera closes when `signal` aborts.
 * @param {object} options
 * @param {boolean} options.isTrayMode
 * @param {Api.Class[]} options.classes
 * @param {() => string} options.getMenu
 * @param {AbortSignal} options.signal
 */
export function createImageView({ isTrayMode, classes, getMenu, signal }) {
  /** @type {Camera | undefined} */
  let activeCamera;
  /** @type {Api.ClassifyItemsResponse | undefined} That of `currentImage`. */
  let currentBill;
  // A response is discarded if a newer request, or a newer choice of image, was made.
  let latestRequestNumber = 0;
  let latestSourceNumber = 0;

  const placeholder = renderHint(
    "Start the camera, or choose a photo.",
    createElement("span.desktop-hint", null, " You can also drop or paste one here."),
  );
  const viewer = createElement("div.viewer", null, placeholder);
  const overlay = createElement("div.overlay");
  const resultSection = createElement("section.stack", { "aria-label": "Result" });
  const cameraButton = renderButton("", "", () => (activeCamera ? holdFrame() : startCamera()));
  const editButton = renderButton("", [createIcon("box"), isTrayMode ? "Correct the bill" : "Draw a box"], () =>
    isTrayMode ? correctBill(-1) : editBox(),
  );

  function updateControls() {
    setChildren(cameraButton, createIcon("camera"), activeCamera ? "Hold" : "Live camera");
    cameraButton.classList.toggle("primary", Boolean(activeCamera));
    editButton.hidden = !currentImage || Boolean(activeCamera);
    editButton.disabled = isTrayMode && resultSection.ariaBusy === "true";
  }

  function stopCamera() {
    activeCamera?.close();
    activeCamera = undefined;
  }

  /** Stop the camera, and show and classify `image`. @param {TriedImage | undefined} image */
  function showStillImage(image) {
    stopCamera();
    if (image !== currentImage) for (const element of [overlay, resultSection]) setChildren(element);
    setCurrentImage(image);
    setChildren(viewer, image ? renderImageFrame(image, "The photo", overlay) : placeholder);
    return classifyImage(image);
  }

  const holdFrame = () => void showStillImage(currentImage);
  const classifyAgain = () => (activeCamera || signal.aborted ? undefined : classifyImage(currentImage));

  function editBox() {
    const image = currentImage;
    if (!image) return;
    openBoxEditor(image, image.box, (box) => {
      image.box = box;
      classifyAgain();
    });
  }

  /** @param {number} index Of the item to select, or -1. */
  function correctBill(index) {
    if (currentImage)
      openBillCorrection(currentImage, currentBill ? toTrayItems(currentBill) : [], index, classifyAgain);
  }

  /** @param {TriedImage} image @param {Box | undefined} box */
  const requestPrediction = async (image, box) =>
    callApi("Classify", { image: { data: await encodeBase64(image.blob), box }, menu: getMenu() });

  /** Classify `image`, make it the current image, and show its result or the error. @param {TriedImage | undefined} image */
  async function classifyImage(image) {
    const requestNumber = ++latestRequestNumber;
    resultSection.ariaBusy = `${Boolean(image) && !activeCamera}`;
    updateControls();
    if (!image) return;
    const { box } = image;
    const request = isTrayMode
      ? encodeBase64(image.blob).then((data) => callApi("ClassifyItems", { image: { data }, menu: getMenu() }))
      : requestPrediction(image, box);
    const [outcome] = await Promise.allSettled([request]);
    if (requestNumber !== latestRequestNumber || signal.aborted)
      return void (image !== currentImage && releaseImage(image));
    setCurrentImage(image);
    currentBill = undefined;
    resultSection.ariaBusy = "false";
    updateControls();
    if (overlay.parentElement) setAspectRatio(overlay.parentElement, image);
    if (outcome.status === "rejected") {
      setChildren(overlay);
      setChildren(
        resultSection,
        renderError(outcome.reason),
        !activeCamera && renderButton("", "Try again", classifyAgain),
      );
    } else if ("items" in outcome.value) showBill(outcome.value, image);
    else showPrediction(outcome.value, image, box);
  }

  /** @param {Api.ClassifyItemsResponse} bill @param {TriedImage} image */
  function showBill(bill, image) {
    currentBill = bill;
    const boxElements = bill.items.map((item, index) => {
      const element = renderBoundingBox(item, parseBox(item.box), image, `${index + 1}`);
      element.onclick = () => activeCamera || correctBill(index);
      return element;
    });
    setChildren(overlay, boxElements);
    setChildren(resultSection, renderBill(bill, activeCamera ? undefined : correctBill), renderLiveHint());
  }

  /**
   * Show the card of `prediction`. A live frame's has no buttons, as its rows move between frames.
   * @param {Api.ClassifyResponse} prediction
   * @param {TriedImage} image
   * @param {Box | undefined} box
   */
  function showPrediction(prediction, image, box) {
    const getCorrectedLabel = () => image.correctedLabels?.[`${box}`];
    /** @param {Api.ClassifyResponse} shown */
    const showBox = (shown) =>
      setChildren(overlay, renderBoundingBox(shown, box ?? [0, 0, image.width, image.height], image));

    async function refreshCard() {
      updateCard(getCorrectedLabel());
      const newPrediction = await requestPrediction(image, box).catch(() => undefined);
      if (!newPrediction || !card.isConnected || newPrediction.revision < prediction.revision) return;
      prediction = newPrediction;
      updateCard(getCorrectedLabel(), prediction);
      showBox(prediction);
    }

    /** @param {string} label */
    const onCorrect = (label) => submitCorrection(image, box, label, refreshCard);
    const { card, updateCard } = createPredictionCard({
      prediction,
      image,
      box,
      classes,
      onCorrect: activeCamera ? undefined : onCorrect,
    });
    updateCard(getCorrectedLabel());
    showBox(prediction);
    setChildren(resultSection, renderOtherCorrections(image, box), card, renderLiveHint());
  }

  const renderLiveHint = () => activeCamera && renderHint("Tap Hold to correct this.");

  /** Open the camera, show its video in the viewer, and start classifying its frames. */
  async function startCamera() {
    const sourceNumber = ++latestSourceNumber;
    const camera = await openCamera();
    if (signal.aborted || sourceNumber !== latestSourceNumber) return camera.close();
    activeCamera = camera;
    setCurrentImage(undefined);
    classifyImage(undefined);
    setChildren(resultSection);
    setChildren(viewer, createElement("div.image-frame", null, camera.video, setChildren(overlay)));
    classifyFrames(camera).catch((error) => {
      if (activeCamera !== camera) return;
      holdFrame();
      showError(error);
    });
  }

  /** Classify frames for as long as `camera` is active, except while the document is hidden. @param {Camera} camera */
  async function classifyFrames(camera) {
    while (activeCamera === camera) {
      const frame = document.hidden ? undefined : await camera.captureFrame();
      if (activeCamera !== camera) releaseImage(frame);
      else if (frame) await classifyImage(frame);
      await new Promise((resolve) => setTimeout(resolve, FRAME_DELAY_MS));
    }
  }

  /** Load, show and classify the first of `files`. @param {File[]} files */
  async function classifyFirstFile([file]) {
    const sourceNumber = ++latestSourceNumber;
    viewer.ariaBusy = "true";
    const image = await loadImageFile(file, file.name).catch(showError);
    viewer.ariaBusy = "false";
    if (!image) return;
    if (sourceNumber !== latestSourceNumber || signal.aborted) releaseImage(image);
    else await showStillImage(image);
  }

  /** @param {Blob} blob */
  async function continueCorrection(blob) {
    if (currentImage?.blob !== blob || activeCamera) showStillImage(await loadJpeg(blob));
    correctBill(-1);
  }

  signal.addEventListener("abort", stopCamera);
  listenForFiles(classifyFirstFile, signal);
  showStillImage(currentImage);
  const imageSources = createElement(
    "div.image-sources",
    null,
    cameraButton,
    renderFilePicker("Choose photo", classifyFirstFile),
    editButton,
  );
  const view = [
    isTrayMode && renderUnsavedCorrections(continueCorrection, signal),
    createElement(
      "div.columns",
      null,
      createElement("div.card.stack.sticky", null, viewer, imageSources),
      resultSection,
    ),
  ];
  return { view, classifyAgain };
}
