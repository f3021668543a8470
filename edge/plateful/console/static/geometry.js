/** @file CSS layout of bounding boxes and crops. */

import { createElement } from "./dom.js";

/** @typedef {[number, number, number, number]} Box Left, top, right and bottom, in image pixels. */
/** @typedef {{width: number, height: number}} Size */
/** @typedef {Size & {url: string}} DisplayedImage */

/**
 * Return a Box message as a Box.
 * @param {Api.Box | undefined} message
 * @returns {Box}
 */
export const parseBox = (message) =>
  message ? [message.left, message.top, message.right, message.bottom] : [0, 0, 0, 0];

/**
 * Return the CSS position and size of a box, as percentages of its image's size.
 * @param {Box} box
 * @param {Size} size
 */
export function computeBoxStyle([left, top, right, bottom], { width, height }) {
  return {
    left: `${(100 * left) / width}%`,
    top: `${(100 * top) / height}%`,
    width: `${(100 * (right - left)) / width}%`,
    height: `${(100 * (bottom - top)) / height}%`,
  };
}

/**
 * Return `frameElement` with its image's aspect ratio, so that the boxes in it align with the image.
 * @param {HTMLElement} frameElement
 * @param {Size} size
 */
export function setAspectRatio(frameElement, { width, height }) {
  frameElement.style.setProperty("--aspect-ratio", `${width / height}`);
  return frameElement;
}

/**
 * Return a frame that shows `image`, with `boxElements` over it.
 * @param {DisplayedImage} image
 * @param {string} description
 * @param {Content} [boxElements]
 */
export function renderImageFrame(image, description, boxElements) {
  const imageElement = createElement("img", { src: image.url, alt: description, draggable: false });
  return setAspectRatio(createElement("div.image-frame", null, imageElement, boxElements), image);
}

/**
 * Return a square element that shows `box` of `image`, or its center crop if there is no box.
 * @param {DisplayedImage} image
 * @param {Box} [box]
 */
export function renderCropPreview({ url, width, height }, box) {
  const shortSide = Math.min(width, height);
  const [left, top, right, bottom] = box ?? [
    (width - shortSide) / 2,
    (height - shortSide) / 2,
    (width + shortSide) / 2,
    (height + shortSide) / 2,
  ];
  const cropSize = { width: right - left, height: bottom - top };
  const previewSide = Math.max(cropSize.width, cropSize.height);
  const imageStyle = computeBoxStyle([-left, -top, width - left, height - top], cropSize);
  const cropStyle = computeBoxStyle([left, top, right, bottom], { width: previewSide, height: previewSide });
  const cropElement = createElement(
    "span",
    { style: { width: cropStyle.width, height: cropStyle.height } },
    createElement("img", { src: url, alt: "", style: imageStyle }),
  );
  return createElement("span.crop-preview", null, cropElement);
}
