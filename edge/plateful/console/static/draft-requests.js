/** @file The requests that load a draft's files and teach it. They continue on any page, and apply it once. */

import { ConsoleError, callApi, callWriteApi, generateRequestId, hasReason, isOutcomeUnknown } from "./api.js";
import { clearDraft, createDraftImage, getImageContent, notifyDraftListeners, updateDraft } from "./drafts.js";
import { encodeBase64, loadImageFile, releaseImage } from "./images.js";
import { toLabelledBoxes } from "./tray-editor.js";

/** @import {Attempt, Draft} from "./drafts.js" */
/**
 * @typedef {object} TeachResult
 * @property {Api.Change} change
 * @property {Api.LearnResponse} [learnResponse]
 * @property {Api.NameReport[]} [nameReports]
 * @property {number} trayCount
 * @property {string[]} skippedFiles
 * @property {string} requestId
 * @property {boolean} [isUndone]
 * @property {boolean} [wasShown]
 */

/** @type {Set<Draft>} */
export const sendingDrafts = new Set();
/** @type {Map<Draft, unknown>} The error of each draft's latest request, if it failed. */
export const draftErrors = new Map();
/** @type {TeachResult[]} Newest first. */
export let teachResults = [];
/** Dispatches "result" when `teachResults` gains one. */
export const resultEvents = new EventTarget();
/** Files are loaded one at a time, to bound the memory of the server and of a phone. */
let loadQueue = Promise.resolve();

export const createNoImagesError = () => new ConsoleError("NO_IMAGES", "take or choose at least one photo first");

/**
 * Add `files` to `draft`, and start loading them.
 * @param {Draft} draft
 * @param {File[]} files
 */
export function addFiles(draft, files) {
  const images = files.map((file) => createDraftImage(draft, { blob: file }, file.name));
  updateDraft(draft, { images: [...draft.images, ...images] });
  resumeLoading(draft);
}

/**
 * Load the files of `draft`, and record an error that leaves some unloaded.
 * @param {Draft} draft
 */
export async function resumeLoading(draft) {
  if (draft.images.every(({ width }) => width)) return;
  draftErrors.delete(draft);
  notifyDraftListeners();
  await loadFiles(draft).catch((error) => draftErrors.set(draft, error));
  notifyDraftListeners();
}

/**
 * Replace each file of `draft` with its normalized image, or with an entry in `skippedFiles`.
 * @param {Draft} draft
 */
function loadFiles(draft) {
  const findFile = () => draft.images.find(({ width }) => !width);
  const loading = loadQueue.then(async () => {
    for (let file = findFile(); file; file = findFile()) {
      const { id, name } = file;
      const result = await loadImageFile(getImageContent(file).blob, name).catch((error) => {
        if (error.reason !== "INVALID_FILE") throw error;
        return String(error.message);
      });
      const index = draft.images.findIndex((image) => image.id === id);
      if (typeof result !== "string") {
        if (index >= 0) updateDraft(draft, { images: draft.images.with(index, createDraftImage(draft, result, name)) });
        releaseImage(result);
      } else if (index >= 0) {
        updateDraft(draft, { images: draft.images.toSpliced(index, 1), skippedFiles: [...draft.skippedFiles, result] });
      }
    }
  });
  loadQueue = loading.catch(() => {});
  return loading;
}

/**
 * Teach `draft`. If that fails, `draftErrors` has the cause.
 * @param {Draft} draft
 */
export async function sendDraft(draft) {
  sendingDrafts.add(draft);
  draftErrors.delete(draft);
  teachResults = teachResults.filter(({ wasShown }) => !wasShown);
  notifyDraftListeners();
  try {
    await (draft.mode === "name" ? sendName(draft) : sendImages(draft));
  } catch (error) {
    draftErrors.set(draft, error);
  }
  sendingDrafts.delete(draft);
  notifyDraftListeners();
}

/** @param {Draft} draft */
async function sendName(draft) {
  // Teaching a name again is harmless, so a retry needs no outcome.
  const { label, description } = draft;
  const requestId = generateRequestId();
  const { change, classes } = await callWriteApi("TeachByName", { label, description, request_id: requestId });
  clearDraft(draft);
  if (change) publishResult({ change, nameReports: classes, trayCount: 0, skippedFiles: [], requestId });
}

/** @param {Draft} draft */
async function sendImages(draft) {
  await loadFiles(draft);
  const wasApplied = await resolveAttempts(draft);
  if (draft.images.length === 0) {
    if (wasApplied) return clearDraft(draft);
    throw createNoImagesError();
  }
  const { images, label, requestId } = draft;
  const isTray = draft.mode === "tray";
  const payloads = await Promise.all(
    images.map(async (image) => ({
      data: await encodeBase64(getImageContent(image).blob),
      ...(isTray ? { items: toLabelledBoxes(image.items ?? []) } : { box: image.box }),
    })),
  );
  const sampleCount = images.reduce((count, { items = [] }) => count + 1 + (isTray ? items.length : 0), 0);
  const earlierAttempts = draft.attempts;
  const attempt = { label, imageIds: images.map(({ id }) => id), sampleCount };
  await updateDraft(draft, { attempts: [...earlierAttempts, attempt] });
  try {
    const response = await callWriteApi("Learn", { label, images: payloads, request_id: requestId });
    // An earlier attempt with the same content can have been applied, and undone, since the query.
    if (!response.change?.undone_by) return completeAttempts(draft, [attempt], response);
  } catch (error) {
    if (isOutcomeUnknown(error) || hasReason(error, "INTERNAL_ERROR")) {
      if (await resolveAttempts(draft).catch(() => false)) return;
      throw error;
    }
    updateDraft(draft, { attempts: earlierAttempts });
    if (!hasReason(error, "REQUEST_ID_REUSED")) throw error;
    if (earlierAttempts.length === 0) updateDraft(draft, { requestId: generateRequestId() });
  }
  await sendImages(draft);
}

/**
 * Query the outcome of the attempts of `draft`, and return whether one is in effect.
 * Its images are then removed from the draft. If it was undone, they stay, for a new request.
 * @param {Draft} draft
 */
export async function resolveAttempts(draft) {
  const { requestId } = draft;
  if (draft.attempts.length === 0) return false;
  const outcome = await callApi("GetRequestOutcome", { request_id: requestId });
  if (draft.requestId !== requestId) return draft.images.length === 0; // A concurrent call resolved them.
  if (!outcome.learn) return false;
  if (outcome.active_sample_count === 0) {
    if (!sendingDrafts.has(draft)) {
      draftErrors.set(
        draft,
        new ConsoleError(
          "UNDONE",
          "these photos were taught, and then removed elsewhere. Teach them again, or discard them",
        ),
      );
    }
    updateDraft(draft, { requestId: generateRequestId(), attempts: [] });
    return false;
  }
  const matches = draft.attempts.filter(({ sampleCount }) => sampleCount === outcome.added_sample_count);
  completeAttempts(draft, matches.length ? matches : draft.attempts, outcome.learn);
  return true;
}

/**
 * Remove what was taught from `draft`, and publish the result.
 * @param {Draft} draft
 * @param {Attempt[]} attempts One of them was applied. An image that is not in all of them is kept.
 * @param {Api.LearnResponse} learnResponse
 */
function completeAttempts(draft, attempts, learnResponse) {
  const { requestId, skippedFiles } = draft;
  const images = draft.images.filter(({ id }) => !attempts.every(({ imageIds }) => imageIds.includes(id)));
  const trayCount = draft.mode === "tray" ? (attempts[0]?.imageIds.length ?? 0) : 0;
  const isLabelUsed = images.length === 0 && attempts.some(({ label }) => label === draft.label);
  draftErrors.delete(draft);
  updateDraft(draft, {
    ...(isLabelUsed && { label: "", description: "" }),
    images,
    skippedFiles: [],
    attempts: [],
    requestId: generateRequestId(),
  });
  const { change } = learnResponse;
  if (change) publishResult({ change, learnResponse, trayCount, skippedFiles, requestId });
}

/** @param {TeachResult} result */
function publishResult(result) {
  teachResults = [result, ...teachResults];
  resultEvents.dispatchEvent(new Event("result"));
}
