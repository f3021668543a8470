/** @file Lazily loaded, cached images that the device stores. */

import { callApi } from "./api.js";
import { createElement } from "./dom.js";

/** @typedef {(fetchOptions: RequestInit) => Promise<Blob>} ImageFetcher */

/** The cache's capacity. An object URL retains its JPEG in memory until it is revoked. */
const MAX_CACHED_IMAGES = 500;
/** Object URLs in insertion order. Ids are never reused, so no entry becomes stale. @type {Map<string, string>} */
const urlByKey = new Map();
/** @type {WeakMap<Element, {key: string, fetchImage: ImageFetcher, abortController?: AbortController}>} */
const pendingImages = new WeakMap();

// An image is fetched when it comes near the viewport, and the fetch is aborted if it leaves.
const viewportObserver = new IntersectionObserver(
  (entries) => {
    for (const { target: imageElement, isIntersecting } of entries) {
      pendingImages.get(imageElement)?.abortController?.abort();
      if (isIntersecting) loadImage(imageElement).catch(() => {}); // The grey placeholder remains.
    }
  },
  { rootMargin: "200px" },
);

/**
 * Fetch and cache the image of `imageElement`, evicting the oldest entry of a full cache.
 * @param {Element} imageElement
 */
async function loadImage(imageElement) {
  const pendingImage = pendingImages.get(imageElement);
  if (!pendingImage) return;
  pendingImage.abortController = new AbortController();
  const jpegBlob = await pendingImage.fetchImage({ signal: pendingImage.abortController.signal, priority: "low" });
  const url = urlByKey.get(pendingImage.key) ?? URL.createObjectURL(jpegBlob);
  viewportObserver.unobserve(imageElement);
  imageElement.setAttribute("src", url);
  urlByKey.set(pendingImage.key, url);
  if (urlByKey.size > MAX_CACHED_IMAGES) {
    const [[oldestKey, oldestUrl]] = urlByKey;
    URL.revokeObjectURL(oldestUrl);
    urlByKey.delete(oldestKey);
  }
}

/**
 * Return an img element that shows the result of `fetchImage`, which is cached under `key`.
 * @param {string} key
 * @param {ImageFetcher} fetchImage
 * @param {string} alt
 */
export function renderLazyImage(key, fetchImage, alt) {
  const imageElement = createElement("img.thumbnail", { alt, src: urlByKey.get(key) });
  if (urlByKey.has(key)) return imageElement;
  pendingImages.set(imageElement, { key, fetchImage });
  viewportObserver.observe(imageElement);
  return imageElement;
}

/** Return an img element that shows a stored sample, or a placeholder without one. @param {number} [sampleId] */
export const renderThumbnail = (sampleId, alt = "") =>
  sampleId
    ? renderLazyImage(
        `sample ${sampleId}`,
        (options) => callApi("GetSampleImage", { sample_id: sampleId }, options),
        alt,
      )
    : createElement("img.thumbnail", { alt });
