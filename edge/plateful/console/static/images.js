/** @file Loading of images from the file picker, by drag and drop, and from the clipboard. */

import { ConsoleError, callApi, isOutcomeUnknown } from "./api.js";
import { createElement, createIcon } from "./dom.js";
import { renderButton } from "./ui.js";

/**
 * @typedef {object} LoadedImage An upright JPEG in the browser's memory.
 * @property {Blob} blob
 * @property {string} url Its object URL, which `releaseImage` revokes.
 * @property {number} width
 * @property {number} height
 */

/**
 * Return the LoadedImage of `blob`.
 * @param {Blob} blob
 * @returns {Promise<LoadedImage>}
 */
export async function loadJpeg(blob) {
  const bitmap = await createImageBitmap(blob);
  const { width, height } = bitmap;
  bitmap.close();
  return { blob, url: URL.createObjectURL(blob), width, height };
}

/**
 * Return the LoadedImage of a file in any supported format, which the server normalizes to a JPEG.
 * @param {Blob} file
 * @param {string} name
 * @throws {ConsoleError} With the reason INVALID_FILE and `name` in its message, if a retry cannot succeed.
 */
export async function loadImageFile(file, name) {
  /** @param {string} cause */
  const createFileError = (cause) => new ConsoleError("INVALID_FILE", `“${name}” was skipped: ${cause}`);
  const firstByte = await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => null);
  if (!firstByte) throw createFileError("it cannot be read. If it is a directory, choose the photos in it");
  const jpeg = await callApi("NormalizeImage", file).catch((error) => {
    throw isOutcomeUnknown(error) ? error : createFileError(error.message);
  });
  return loadJpeg(jpeg);
}

/**
 * Return the bytes of `blob` in base64, as `ImagePayload.data` takes them.
 * @param {Blob} blob
 * @returns {Promise<string>}
 */
export function encodeBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(",")[1]);
    reader.onerror = () =>
      reject(new ConsoleError("UNREADABLE_IMAGE", "the browser cannot read a photo. Add it again"));
    reader.readAsDataURL(blob);
  });
}

/**
 * Revoke the object URL of `image`.
 * @param {{url: string} | undefined} image
 */
export const releaseImage = (image) => image && URL.revokeObjectURL(image.url);

/**
 * Return a button that opens the file picker, and its hidden input. A selection calls `onFiles`.
 * @param {string} buttonText
 * @param {(files: File[]) => void} onFiles
 * @param {{multiple?: boolean, accessibleName?: string}} [options]
 */
export function renderFilePicker(buttonText, onFiles, { multiple = false, accessibleName = buttonText } = {}) {
  const fileInput = createElement("input", {
    type: "file",
    accept: "image/*,.heic,.heif,.avif",
    multiple,
    hidden: true,
  });
  fileInput.onchange = () => {
    if (fileInput.files?.length) onFiles([...fileInput.files]);
    fileInput.value = "";
  };
  const content = [createIcon("image"), buttonText];
  return [renderButton("", content, () => fileInput.click(), { "aria-label": accessibleName }), fileInput];
}

/**
 * Call `onFiles` with dropped and pasted files until `signal` aborts, except while a dialog is open.
 * @param {(files: File[]) => void} onFiles
 * @param {AbortSignal} signal
 */
export function listenForFiles(onFiles, signal) {
  /** @param {DataTransfer | null} dataTransfer */
  function handleDataTransfer(dataTransfer) {
    if (dataTransfer?.files.length && !document.querySelector("dialog[open]")) onFiles([...dataTransfer.files]);
  }
  addEventListener("drop", (event) => handleDataTransfer(event.dataTransfer), { signal });
  document.addEventListener("paste", (event) => handleDataTransfer(event.clipboardData), { signal });
}

// By default the browser navigates to a file that is dropped outside the drop zone.
for (const eventType of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
  addEventListener(eventType, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("drag-over", eventType === "dragover");
  });
}
