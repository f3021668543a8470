/** @file The Teach page, whose form edits one draft: photos of a dish, whole trays, or a name. */

import { callApi } from "../api.js";
import { findEquivalentClass } from "../class-list.js";
import { createElement, setChildren } from "../dom.js";
import {
  addFiles,
  createNoImagesError,
  draftErrors,
  resolveAttempts,
  resumeLoading,
  sendDraft,
  sendingDrafts,
} from "../draft-requests.js";
import {
  clearDraft,
  createDraft,
  draftEvents,
  draftsLoaded,
  isDraftEmpty,
  isDraftStored,
  listDrafts,
  notifyDraftListeners,
  updateDraft,
} from "../drafts.js";
import { listenForFiles } from "../images.js";
import { renderModeSelector } from "../mode-selector.js";
import { formatCount, isSameName } from "../text.js";
import {
  createActionHandler,
  openDialog,
  renderButton,
  renderError,
  renderField,
  renderHint,
  renderNotice,
  renderPageHeader,
  showToast,
} from "../ui.js";
import { renderSkippedFiles } from "./learn-report.js";
import { createImageArea, editTray } from "./teach-images.js";
import { describeDraft, renderResultColumn } from "./teach-results.js";

/** @import {Draft} from "../drafts.js" */

/** @type {Array<[Draft["mode"], string]>} */
const MODE_OPTIONS = [
  ["dish", "One dish"],
  ["tray", "Trays"],
  ["name", "By name"],
];
/** The interval between queries for the outcome of a request whose response was lost. A heuristic. */
const OUTCOME_POLL_MS = 3000;

/** The draft in the form. It is module state, so that it is the same after a visit to another page. */
let currentDraft = createDraft("dish");
const initialDraftSelected = draftsLoaded.then(() => {
  currentDraft = listEditableDrafts()[0] ?? currentDraft;
});

/** Return the drafts that the form can show, newest first. */
function listEditableDrafts() {
  return listDrafts().filter((draft) => draft.mode !== "correction" && !sendingDrafts.has(draft));
}

/** Return whether `draft` has more than a label, and so is kept when another is opened. @param {Draft} draft */
const hasContent = (draft) => !isDraftEmpty({ ...draft, label: "" }) || draftErrors.has(draft);

/** Show `draft` in the form. @param {Draft} draft */
function selectDraft(draft) {
  const previousDraft = currentDraft;
  currentDraft = draft;
  if (previousDraft !== draft && !hasContent(previousDraft) && !sendingDrafts.has(previousDraft))
    clearDraft(previousDraft);
  updateDraft(draft, {});
}

/**
 * Show the draft with this mode and label, which is new if there is none.
 * @param {Draft["mode"]} mode
 * @param {string} label
 */
function openDraft(mode, label) {
  const existingDraft = listEditableDrafts().find(
    (draft) => draft.mode === mode && (mode === "tray" || isSameName(draft.label, label)),
  );
  selectDraft(existingDraft ?? createDraft(mode, mode === "tray" ? "" : label));
}

/** Change the form's mode. Photos move between "dish" and "tray". @param {Draft["mode"]} mode */
function selectMode(mode) {
  if (currentDraft.images.length && mode !== "name") updateDraft(currentDraft, { mode });
  else openDraft(mode, currentDraft.label);
}

/** Teach the current draft, and leave the form free for the next one. */
async function submitCurrentDraft() {
  const draft = currentDraft;
  currentDraft = createDraft(draft.mode);
  await sendDraft(draft);
  if (isDraftEmpty(draft)) return;
  const isFormUnused = isDraftEmpty(currentDraft);
  if (isFormUnused) selectDraft(draft);
  if (!draftErrors.has(draft) || (isFormUnused && document.querySelector(".teach-form"))) return;
  const link = createElement("a.button.text-button", { href: "#teach", onclick: () => selectDraft(draft) }, "Open");
  showToast("error", `Teaching ${describeDraft(draft)} did not finish. The draft is kept.`, link);
}

/** Open the dialog that discards `draft`. @param {Draft} draft */
function confirmDiscard(draft) {
  openDialog({
    title: "Discard the draft?",
    body: createElement("p", null, `It has ${describeDraft(draft)}.`),
    submitText: "Discard",
    submitVariant: "danger",
    onSubmit() {
      draftErrors.delete(draft);
      clearDraft(draft);
    },
  });
}

/** Return the row of a draft that is not in the form. @param {Draft} draft */
function renderDraftRow(draft) {
  const description = describeDraft(draft);
  return createElement(
    "div.list-item",
    null,
    createElement("span.list-item-text", null, description),
    renderButton("text-button", "Open", () => selectDraft(draft), { "aria-label": `Open ${description}` }),
    renderButton("text-button.text-danger", "Discard", () => confirmDiscard(draft), {
      "aria-label": `Discard ${description}`,
    }),
  );
}

/** Return the index of the first tray whose boxes are not confirmed, or -1. @param {Draft} draft */
const findUnconfirmedTray = ({ mode, images }) =>
  mode === "tray" ? images.findIndex((image) => !image.isConfirmed) : -1;

/** @param {Draft} draft */
function formatSubmitText(draft) {
  const { mode, images } = draft;
  if (mode === "name") return "Teach by name";
  if (findUnconfirmedTray(draft) >= 0) return `Check tray ${findUnconfirmedTray(draft) + 1}`;
  return images.length ? `Teach ${formatCount(images.length, mode === "tray" ? "tray" : "photo")}` : "Teach";
}

/** Return the messages about `draft`. @param {Draft} draft */
const renderDraftNotices = (draft) => [
  renderSkippedFiles(draft.skippedFiles),
  draftErrors.has(draft) && renderError(draftErrors.get(draft)),
  draft.attempts.length > 0 &&
    renderNotice("warning", "The device may have saved these photos. Teach checks that first, so none is added twice."),
  !isDraftStored(draft) && renderNotice("warning", "This browser cannot store the draft, so a reload would lose it."),
];

/** Query the outcome of every request whose response was lost. */
function pollOutcomes() {
  for (const draft of listEditableDrafts()) resolveAttempts(draft).catch(() => {}); // The next poll repeats it.
}

/**
 * Return the Teach page. The query parameters `label` and `mode` select a draft.
 * It needs no response from the device, so photos can be taken while that is unreachable.
 * @type {PageRenderer}
 */
export async function renderTeachPage(query, signal) {
  await initialDraftSelected;
  if (query.size) {
    openDraft(MODE_OPTIONS.find(([mode]) => mode === query.get("mode"))?.[0] ?? "dish", query.get("label") ?? "");
    history.replaceState(null, "", "#teach"); // A reload must show the draft, even if its label was edited.
  }
  /** @type {Api.Class[]} */
  let classes = [];
  const getDraft = () => currentDraft;
  const labelSuggestions = createElement("datalist", { id: "label-suggestions" });
  const labelInput = createElement("input", {
    list: labelSuggestions.id,
    autocomplete: "off",
    placeholder: "Tomato soup",
    dir: "auto",
  });
  const descriptionInput = createElement("input", {
    autocomplete: "off",
    placeholder: "Red soup in a bowl, with basil",
    dir: "auto",
  });
  labelInput.oninput = () => updateDraft(currentDraft, { label: labelInput.value });
  descriptionInput.oninput = () => updateDraft(currentDraft, { description: descriptionInput.value });
  const labelHint = renderHint();
  const labelField = createElement(
    "div",
    null,
    renderField("Name of the dish", labelInput),
    labelHint,
    labelSuggestions,
  );
  const descriptionField = renderField("Description (optional)", descriptionInput);
  const { imageArea, updateImageArea } = createImageArea(getDraft, signal);
  const modeSelector = renderModeSelector("What to teach", MODE_OPTIONS, currentDraft.mode, selectMode);
  const notices = createElement("div.stack");
  const submitButton = createElement("button.primary.large");
  const discardButton = renderButton("text-button.text-danger", "Discard draft", () => confirmDiscard(currentDraft));
  const draftList = createElement("section.card.other-drafts", { "aria-label": "Drafts that are not taught yet" });
  /** @type {Map<HTMLElement, string>} */
  const renderedStates = new Map();

  /**
   * Render the children of `element` if `state` has changed, as an alert would be announced again.
   * @param {HTMLElement} element
   * @param {unknown[]} state
   * @param {() => Content} renderContent
   */
  function updateElement(element, state, renderContent) {
    if (renderedStates.get(element) !== JSON.stringify(state)) setChildren(element, renderContent());
    renderedStates.set(element, JSON.stringify(state));
  }

  function updateForm() {
    const draft = currentDraft;
    const { mode, label, description } = draft;
    for (const [index, input] of modeSelector.querySelectorAll("input").entries())
      input.checked = MODE_OPTIONS[index][0] === mode;
    if (labelInput.value !== label) labelInput.value = label;
    if (descriptionInput.value !== description) descriptionInput.value = description;
    labelField.hidden = mode === "tray";
    labelInput.required = mode !== "tray";
    descriptionField.hidden = mode !== "name";
    imageArea.hidden = mode === "name";
    const sampleCount = findEquivalentClass(classes, label)?.samples;
    labelHint.textContent = sampleCount ? `Adds to the ${formatCount(sampleCount, "photo")} that it has.` : "";
    submitButton.textContent = formatSubmitText(draft);
    discardButton.hidden = draft.images.length + draft.skippedFiles.length === 0;
    updateImageArea();
    const noticeState = [draft.skippedFiles, `${draftErrors.get(draft)}`, draft.attempts.length, isDraftStored(draft)];
    updateElement(notices, noticeState, () => renderDraftNotices(draft));
    const otherDrafts = listEditableDrafts().filter((other) => other !== draft && hasContent(other));
    draftList.hidden = otherDrafts.length === 0;
    updateElement(
      draftList,
      otherDrafts.map((other) => other.id + describeDraft(other)),
      () => [createElement("h3", null, "Not taught yet"), otherDrafts.map(renderDraftRow)],
    );
  }

  async function reloadClasses() {
    classes = await callApi("ListClasses").catch(() => classes);
    setChildren(
      labelSuggestions,
      classes.map(({ label }) => createElement("option", { value: label })),
    );
    updateForm();
    return classes;
  }

  /** Open the editor of the first unconfirmed tray or, if there is none, teach the draft. */
  async function handleSubmit() {
    const draft = currentDraft;
    if (draft.mode !== "name" && draft.images.length + draft.attempts.length === 0) throw createNoImagesError();
    if (draft.mode === "tray" && draft.images.some(({ width }) => !width)) await resumeLoading(draft);
    const tray = draft.images[findUnconfirmedTray(draft)];
    if (tray) return tray.width && editTray(draft, tray, signal);
    if (draft === currentDraft) submitCurrentDraft();
  }

  /** @param {string} label */
  function startImageDraft(label) {
    openDraft("dish", label);
    imageArea.querySelector("button")?.focus();
    scrollTo(0, 0);
  }

  const pollTimer = setInterval(() => (signal.aborted ? clearInterval(pollTimer) : pollOutcomes()), OUTCOME_POLL_MS);
  draftEvents.addEventListener("change", updateForm, { signal });
  listenForFiles((files) => {
    if (currentDraft.mode === "name") selectMode("dish");
    addFiles(currentDraft, files);
  }, signal);
  for (const draft of listEditableDrafts()) resumeLoading(draft);
  pollOutcomes();
  reloadClasses();
  notifyDraftListeners();
  const form = createElement(
    "form.card.stack.teach-form",
    { onsubmit: createActionHandler(handleSubmit) },
    modeSelector,
    labelField,
    descriptionField,
    notices,
    imageArea,
    submitButton,
    discardButton,
  );
  const resultColumn = renderResultColumn({ signal, getDraft, reloadClasses, onAddImages: startImageDraft });
  return [
    renderPageHeader("Teach a dish"),
    createElement("div.columns", null, createElement("div.stack", null, draftList, form), resultColumn),
  ];
}
