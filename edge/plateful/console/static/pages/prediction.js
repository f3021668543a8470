/** @file The views of a prediction: its bounding box, its nearest samples, and the card that corrects it. */

import { BACKGROUND_LABEL, findClass, openClassPicker } from "../class-list.js";
import { createElement, setChildren } from "../dom.js";
import { computeBoxStyle, renderCropPreview } from "../geometry.js";
import { formatAttributes, formatPercent, isSameName } from "../text.js";
import { renderThumbnail } from "../thumbnails.js";
import { renderButton, renderHint, renderName } from "../ui.js";

/** @import {Box, DisplayedImage, Size} from "../geometry.js" */
/** @typedef {Api.ClassifyResponse | Api.Item} Prediction */

/** @type {Record<string, string>} The explanation of each UnknownReason of kiosk.proto. */
const UNKNOWN_REASON_MESSAGES = {
  TOO_CLOSE: "Several classes fit.",
  UNFAMILIAR: "It is like nothing that was taught.",
  OFF_MENU: "It is most like a class that is not on this menu.",
  NO_CLASSES: "No class is taught, or none on this menu.",
};

/** @param {Prediction} prediction */
export const formatConfidence = (prediction) =>
  formatPercent("confidence" in prediction ? prediction.confidence : prediction.candidates[0].confidence);

/** Return the attributes of a prediction's label, or why it has none. @param {Prediction} prediction */
export const describePrediction = ({ label, attributes, unknown_reason: reason }) =>
  label ? formatAttributes(attributes) : (UNKNOWN_REASON_MESSAGES[reason] ?? "");

/**
 * Return the labelled box of `prediction`.
 * @param {Prediction} prediction
 * @param {Box} box
 * @param {Size} imageSize
 * @param {string} [prefix] Such as the item's number on the bill.
 */
export function renderBoundingBox(prediction, box, imageSize, prefix) {
  const { label } = prediction;
  const boxLabel = createElement(
    "span.box-label",
    null,
    prefix && createElement("b.box-number", null, prefix),
    renderName(label ?? "Unknown"),
    label && createElement("b", null, formatConfidence(prediction)),
  );
  return createElement(
    label ? "div.bounding-box" : "div.bounding-box.unknown",
    { style: computeBoxStyle(box, imageSize) },
    boxLabel,
  );
}

/** Return the nearest samples of the first candidate. @param {Prediction} prediction */
export function renderMatches({ matches, candidates }) {
  const figures = matches.map(({ sample_id: sampleId, similarity }) =>
    createElement(
      "figure",
      null,
      renderThumbnail(sampleId, `Photo ${sampleId}`),
      createElement("figcaption", null, `${formatPercent(similarity)} alike`),
    ),
  );
  return (
    figures.length > 0 &&
    createElement(
      "div",
      null,
      createElement("h3", null, "Closest photos of ", renderName(candidates[0].label)),
      createElement("div.matches", null, figures),
    )
  );
}

/**
 * Return the card of one dish's prediction, and the function that updates it after a correction.
 * An update moves no button, so that a second tap lands where it was aimed.
 * @param {object} options
 * @param {Api.ClassifyResponse} options.prediction
 * @param {DisplayedImage} options.image
 * @param {Box} [options.box]
 * @param {Api.Class[]} options.classes
 * @param {(label: string) => Promise<void>} [options.onCorrect] Without it, the card has no buttons.
 */
export function createPredictionCard({ prediction, image, box, classes, onCorrect }) {
  /** @type {Map<HTMLElement, string>} */
  const labelsByButton = new Map();

  /** @param {string} label @param {string} variant @param {Content} content @param {string} accessibleName */
  function renderCorrectionButton(label, variant, content, accessibleName) {
    /** @param {Event} event */
    const handleTap = (event) => event instanceof UIEvent && event.detail < 2 && onCorrect?.(label);
    const button = renderButton(variant, content, handleTap, { "aria-label": accessibleName, "aria-pressed": false });
    labelsByButton.set(button, label);
    return button;
  }

  /** @param {Api.Candidate} candidate */
  function renderCandidate({ label, confidence }) {
    const content = [
      renderThumbnail(findClass(classes, label)?.first_sample_id),
      createElement(
        "span.list-item-text",
        null,
        renderName(label),
        createElement("meter", { value: confidence, "aria-hidden": true }),
      ),
      createElement("span.percentage", null, formatPercent(confidence)),
    ];
    if (!onCorrect) return createElement("div.list-item", null, content);
    return renderCorrectionButton(label, "list-item.candidate", content, `It is ${label}`);
  }

  /** @param {Api.ClassifyResponse} shown */
  const renderHeader = (shown) => [
    renderCropPreview(image, box),
    createElement(
      "div.list-item-text",
      null,
      createElement("h2", null, renderName(shown.label ?? "Unknown")),
      renderHint(describePrediction(shown)),
    ),
    shown.label && createElement("b.confidence", { title: "Confidence" }, formatConfidence(shown)),
  ];

  const header = createElement("div.list-item", null, renderHeader(prediction));
  const correctionStatus = createElement("p.notice.success", { role: "status" });
  const matchSection = createElement("div", null, renderMatches(prediction));
  const otherButtons = onCorrect && [
    renderButton("text-button", "Something else…", () =>
      openClassPicker({ title: "What is it?", allowNewClass: true, onSelect: onCorrect }),
    ),
    renderCorrectionButton(BACKGROUND_LABEL, "text-button", "Not food", "Not food"),
  ];
  const card = createElement(
    "article.card.stack.prediction",
    null,
    header,
    createElement(
      "div",
      null,
      onCorrect && createElement("h3", null, prediction.label ? "Wrong? Tap what it is" : "Tap what it is"),
      createElement("div.candidates", null, prediction.candidates.map(renderCandidate), otherButtons),
    ),
    correctionStatus,
    matchSection,
  );

  /**
   * @param {string | undefined} correctedLabel What the image is taught as.
   * @param {Api.ClassifyResponse} [newPrediction]
   */
  function updateCard(correctedLabel, newPrediction) {
    for (const [button, label] of labelsByButton) button.ariaPressed = `${isSameName(label, correctedLabel ?? "")}`;
    const name = correctedLabel === BACKGROUND_LABEL ? "not food" : renderName(`“${correctedLabel}”`);
    setChildren(correctionStatus, correctedLabel && ["Taught as ", name, ". Another tap replaces that."]);
    if (!newPrediction) return;
    if (header.isConnected) header.style.height = `${header.getBoundingClientRect().height}px`;
    setChildren(header, renderHeader(newPrediction));
    setChildren(matchSection, renderMatches(newPrediction));
  }

  return { card, updateCard };
}
