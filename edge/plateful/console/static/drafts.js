/** @file Unsent work with its images, in IndexedDB, so that it survives a reload and every tab has it. */

import { generateRequestId } from "./api.js";

/** @import {Box} from "./geometry.js" */
/** @import {LoadedImage} from "./images.js" */
/** @import {TrayItem} from "./tray-editor.js" */
/**
 * @typedef {object} DraftImage
 * @property {string} id The key of its blob, which never changes.
 * @property {string} name
 * @property {number} width 0 while the blob is a file that has not been normalized.
 * @property {number} height
 * @property {Box} [box] Of one dish.
 * @property {TrayItem[]} [items] Of a tray.
 * @property {boolean} [isConfirmed] Whether the technician has confirmed `items`.
 */
/**
 * @typedef {object} Attempt A Learn request whose outcome is unknown.
 * @property {string} label
 * @property {string[]} imageIds
 * @property {number} sampleCount
 */
/**
 * @typedef {object} Draft
 * @property {string} id
 * @property {"dish" | "tray" | "name" | "correction"} mode
 * @property {string} label
 * @property {string} description
 * @property {DraftImage[]} images
 * @property {string[]} skippedFiles A message for each invalid file.
 * @property {string} requestId Shared by all `attempts`, so that at most one is applied.
 * @property {Attempt[]} attempts
 * @property {number} updateTime
 */

/** A larger file is not copied to the database, as the server rejects it: `MAX_IMAGE_BYTES` of limits.py. */
const MAX_STORED_BYTES = 64 * 2 ** 20;

/** @type {Map<string, Draft>} */
const drafts = new Map();
/** @type {Map<string, {blob: Blob, url: string, draftId: string, isStored: boolean}>} By image id. */
const blobs = new Map();
/** @type {Set<string>} The drafts whose latest write failed. */
const unstoredIds = new Set();
let pendingWriteCount = 0;
const channel = new BroadcastChannel("drafts");

/** Dispatches "change" when any draft changes. */
export const draftEvents = new EventTarget();
export const notifyDraftListeners = () => draftEvents.dispatchEvent(new Event("change"));

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
const waitForRequest = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const request = indexedDB.open("plateful", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("drafts", { keyPath: "id" });
    request.result.createObjectStore("blobs");
  };
  return waitForRequest(request);
}

const database = openDatabase();

/**
 * Release the blobs of the draft `draftId` that it no longer has, and return their ids.
 * @param {string} draftId
 */
function releaseUnusedBlobs(draftId) {
  const usedIds = new Set(drafts.get(draftId)?.images.map(({ id }) => id));
  const unused = [...blobs].filter(([id, entry]) => entry.draftId === draftId && !usedIds.has(id));
  for (const [id, { url }] of unused) {
    URL.revokeObjectURL(url);
    blobs.delete(id);
  }
  return unused.map(([id]) => id);
}

/**
 * Replace the copy in memory of the draft `draftId` with the stored one.
 * @param {string} draftId
 */
async function readDraft(draftId) {
  const transaction = (await database).transaction(["drafts", "blobs"]);
  /** @type {Draft | undefined} */
  const stored = await waitForRequest(transaction.objectStore("drafts").get(draftId));
  for (const { id } of stored?.images.filter((image) => !blobs.has(image.id)) ?? []) {
    const blob = await waitForRequest(transaction.objectStore("blobs").get(id));
    if (blob) blobs.set(id, { blob, url: URL.createObjectURL(blob), draftId, isStored: true });
  }
  // The object is updated in place, as pages and requests refer to it.
  const draft = Object.assign(drafts.get(draftId) ?? {}, stored ?? { ...createDraft("dish"), id: draftId });
  drafts.set(draftId, draft);
  releaseUnusedBlobs(draftId);
  notifyDraftListeners();
}

/** Settles once the stored drafts are in memory, or the browser has denied access to them. */
export const draftsLoaded = database
  .then((db) => waitForRequest(db.transaction("drafts").objectStore("drafts").getAllKeys()))
  .then((ids) => Promise.all(ids.map((id) => readDraft(String(id)))))
  .catch(() => {}); // The first write fails too, and is reported.

channel.onmessage = ({ data }) => readDraft(data);

addEventListener("beforeunload", (event) => (pendingWriteCount || unstoredIds.size) && event.preventDefault());

/**
 * Return a new draft, which is stored once it has content.
 * @param {Draft["mode"]} mode
 * @returns {Draft}
 */
export function createDraft(mode, label = "") {
  const [id, requestId] = [generateRequestId(), generateRequestId()];
  return { id, mode, label, description: "", images: [], skippedFiles: [], requestId, attempts: [], updateTime: 0 };
}

/** @param {Draft} draft */
export const isDraftEmpty = ({ label, description, images, skippedFiles, attempts }) =>
  !(label || description || images.length || skippedFiles.length || attempts.length);

/** Return the drafts that have content, newest first. */
export const listDrafts = () =>
  [...drafts.values()].filter((draft) => !isDraftEmpty(draft)).sort((a, b) => b.updateTime - a.updateTime);

/**
 * Return whether the browser stored the latest state of `draft`.
 * @param {Draft} draft
 */
export const isDraftStored = (draft) => !unstoredIds.has(draft.id);

/**
 * Return a new image of `draft`, which `updateDraft` must then add to its images.
 * @param {Draft} draft
 * @param {{blob: Blob, url?: string, width?: number, height?: number}} source Without a size, a file.
 * @returns {DraftImage}
 */
export function createDraftImage(draft, { blob, width = 0, height = 0 }, name = "") {
  const id = generateRequestId();
  blobs.set(id, { blob, url: URL.createObjectURL(blob), draftId: draft.id, isStored: blob.size > MAX_STORED_BYTES });
  return { id, name, width, height };
}

/**
 * Return the content of `image`. It is an empty blob if the browser has lost it.
 * @param {DraftImage} image
 * @returns {LoadedImage}
 */
export function getImageContent({ id, width, height }) {
  const { blob, url } = blobs.get(id) ?? { blob: new Blob(), url: "" };
  return { blob, url, width, height };
}

/**
 * Set `fields` of `draft`, and resolve once it is stored or that has failed. An empty draft is deleted.
 * @param {Draft} draft
 * @param {Partial<Draft>} fields
 */
export async function updateDraft(draft, fields) {
  drafts.set(draft.id, Object.assign(draft, fields, { updateTime: Date.now() }));
  const deletedIds = releaseUnusedBlobs(draft.id);
  notifyDraftListeners();
  pendingWriteCount += 1;
  try {
    await writeDraft(draft, deletedIds);
    channel.postMessage(draft.id);
    if (unstoredIds.delete(draft.id)) notifyDraftListeners();
  } catch {
    if (isDraftEmpty(draft)) unstoredIds.delete(draft.id);
    else unstoredIds.add(draft.id);
    notifyDraftListeners();
  } finally {
    pendingWriteCount -= 1;
  }
}

/**
 * Set `fields` of the image `imageId`, if `draft` still has it.
 * @param {Draft} draft
 * @param {string} imageId
 * @param {Partial<DraftImage>} fields
 */
export const updateDraftImage = (draft, imageId, fields) =>
  updateDraft(draft, { images: draft.images.map((image) => (image.id === imageId ? { ...image, ...fields } : image)) });

/** @param {Draft} draft */
export const clearDraft = (draft) => updateDraft(draft, { ...createDraft(draft.mode), id: draft.id });

/**
 * Write `draft` and its new blobs in one transaction.
 * @param {Draft} draft
 * @param {string[]} deletedIds Of blobs.
 */
async function writeDraft(draft, deletedIds) {
  const transaction = (await database).transaction(["drafts", "blobs"], "readwrite");
  const [draftStore, blobStore] = [transaction.objectStore("drafts"), transaction.objectStore("blobs")];
  const newEntries = [...blobs].filter(([, entry]) => entry.draftId === draft.id && !entry.isStored);
  for (const id of deletedIds) blobStore.delete(id);
  for (const [id, entry] of newEntries) {
    blobStore.put(entry.blob, id);
    entry.isStored = true;
  }
  if (isDraftEmpty(draft)) draftStore.delete(draft.id);
  else draftStore.put(draft);
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => {
      for (const [, entry] of newEntries) entry.isStored = false;
      reject(transaction.error);
    };
  });
}
