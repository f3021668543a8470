/** @file The page of one class: its samples, its attributes, and the Rename, Merge and Forget actions. */

import { callApi } from "../api.js";
import { fetchAllClasses, findEquivalentClass, openClassPicker } from "../class-list.js";
import { createElement, createIcon } from "../dom.js";
import { formatClassUrl, formatPageUrl, navigateAfter } from "../navigation.js";
import { formatCount } from "../text.js";
import { renderThumbnail } from "../thumbnails.js";
import {
  applyChange,
  openDialog,
  renderBackLink,
  renderButton,
  renderEmptyState,
  renderHint,
  renderName,
  renderPageHeader,
} from "../ui.js";
import { renderAttributeForm } from "./attribute-form.js";
import { renderClassActions } from "./class-actions.js";

/** The ids of the selected samples. Module state, so that a refresh keeps them. @type {Set<number>} */
const selectedSampleIds = new Set();

addEventListener("hashchange", () => selectedSampleIds.clear());

/** Return the page of the class whose id or label is the query parameter `label`. @type {PageRenderer} */
export async function renderClassDetailPage(query, signal) {
  const classes = await fetchAllClasses();
  const reference = query.get("label") ?? "";
  const classInfo = classes.find(({ id }) => id === reference) ?? findEquivalentClass(classes, reference);
  const backLink = renderBackLink("#classes", "Classes");
  if (!classInfo) {
    const hint = renderHint(
      "It has no photos left, or was renamed, merged or forgotten. The history says which, and can undo it.",
    );
    const historyLink = createElement("a.button", { href: "#history" }, "History");
    return [backLink, renderEmptyState("There is no such class", hint, historyLink)];
  }
  const samples = await callApi("ListSamples", { label: classInfo.id });
  if (!signal.aborted) history.replaceState(null, "", formatClassUrl(classInfo.id)); // A rename keeps the id.
  return [
    backLink,
    renderPageHeader(renderName(classInfo.label), renderClassActions(classInfo)),
    createElement("div.columns", null, renderSampleGrid(classInfo, samples), renderAttributeForm(classInfo)),
  ];
}

/**
 * Return a grid of selectable `samples`, with buttons that view, move or delete the selection.
 * @param {Api.Class} classInfo
 * @param {Api.Sample[]} samples
 */
function renderSampleGrid({ label }, samples) {
  const getSelectedIds = () => samples.map(({ id }) => id).filter((id) => selectedSampleIds.has(id));
  const selectionStatus = createElement("span.muted");

  const openGallery = () =>
    openDialog({
      title: label,
      isWide: true,
      cancelText: "Close",
      body: createElement(
        "div.image-gallery",
        null,
        getSelectedIds().map((id) => renderThumbnail(id, `Photo ${id}`)),
      ),
    });
  const openMoveDialog = () => {
    const sampleIds = getSelectedIds();
    return openClassPicker({
      title: `Move ${formatCount(sampleIds.length, "photo")} to`,
      excludedLabel: label,
      allowNewClass: true,
      onSelect: (targetLabel) =>
        navigateAfter(applyChange("MoveSamples", { sample_ids: sampleIds, label: targetLabel })),
    });
  };
  const deleteSelection = () => navigateAfter(applyChange("DeleteSamples", { sample_ids: getSelectedIds() }));
  const actionButtons = [
    renderButton("", "View", openGallery),
    renderButton("", "Move", openMoveDialog),
    renderButton("text-danger", "Delete", deleteSelection),
  ];

  function updateActionBar() {
    const selectedCount = getSelectedIds().length;
    selectionStatus.textContent = selectedCount
      ? `${selectedCount} selected`
      : "Select photos to view, move or delete them.";
    for (const button of actionButtons) button.hidden = !selectedCount;
  }

  /** @param {Api.Sample} sample */
  function renderTile({ id, name }) {
    const checkbox = createElement("input", {
      type: "checkbox",
      checked: selectedSampleIds.has(id),
      "aria-label": `Photo ${id} ${name}`.trim(),
    });
    checkbox.onchange = () => selectedSampleIds[checkbox.checked ? "add" : "delete"](id);
    return createElement("li", null, createElement("label.tile", { title: name }, renderThumbnail(id), checkbox));
  }

  const addImagesLink = createElement(
    "a.button.text-button",
    { href: formatPageUrl("teach", { label }) },
    createIcon("teach"),
    "Add photos",
  );
  updateActionBar();
  return createElement(
    "section.card.stack",
    null,
    createElement(
      "div.row.justify-between",
      null,
      createElement("h2", null, formatCount(samples.length, "photo")),
      addImagesLink,
    ),
    createElement("ul.tile-grid", { onchange: updateActionBar }, samples.map(renderTile)),
    samples.length &&
      createElement(
        "div.row.justify-between.action-bar",
        null,
        selectionStatus,
        createElement("div.row", null, actionButtons),
      ),
  );
}
