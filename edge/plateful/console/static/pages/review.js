/** @file The Review page: customers' corrections, flagged trays, and clusters of unknown items. */

import { ConsoleError, callApi } from "../api.js";
import { BACKGROUND_LABEL, openClassPicker } from "../class-list.js";
import { createElement } from "../dom.js";
import { FormDraft } from "../form-drafts.js";
import { computeBoxStyle, parseBox, setAspectRatio } from "../geometry.js";
import { navigateAfter } from "../navigation.js";
import { renderPagedList } from "../paged-list.js";
import { formatCount, formatDateTime, formatPercent, formatPrice, joinDetails } from "../text.js";
import { renderLazyImage } from "../thumbnails.js";
import { openTrayEditor, toLabelledBoxes } from "../tray-editor.js";
import {
  applyChange,
  renderButton,
  renderEmptyState,
  renderHint,
  renderName,
  renderNotice,
  renderPageHeader,
} from "../ui.js";

/** How many predicted labels a cluster's card offers. */
const MAX_SUGGESTED_LABELS = 2;
/** A less confident prediction is not offered, as one tap would teach it. A heuristic. */
const MIN_SUGGESTION_CONFIDENCE = 0.25;
/** @type {Partial<Record<Api.ReviewEntry["reason"], string>>} */
const REASON_TITLES = {
  QUEUE_REASON_CONTRADICTS_PREDICTION: "A customer disagrees",
  QUEUE_REASON_CONTRADICTS_SAMPLES: "A customer contradicts a taught photo",
  QUEUE_REASON_NOT_A_CANDIDATE: "A customer chose an unlikely class",
  QUEUE_REASON_TEACHES_BACKGROUND: "A customer says it is not food",
  QUEUE_REASON_CHANGES_BOXES: "A customer changed a tray's items",
  QUEUE_REASON_UNKNOWN_ITEM: "An unknown item",
  QUEUE_REASON_FLAGGED_TRAY: "A bill needed review",
};

/** The entries that were unticked in their cluster. Module state, so that a refresh keeps them. @type {Set<number>} */
const excludedIds = new Set();

/** Return the Review page. @type {PageRenderer} */
export async function renderReviewPage() {
  const entries = await callApi("ListReviewEntries");
  /** @type {Map<string, Api.ReviewEntry[]>} */
  const entriesByGroup = new Map();
  for (const entry of entries) {
    const key = entry.cluster_id ? `cluster ${entry.cluster_id}` : `entry ${entry.id}`;
    entriesByGroup.set(key, [...(entriesByGroup.get(key) ?? []), entry]);
  }
  const groups = [...entriesByGroup.values()].sort((first, second) => second.length - first.length);
  const list = await renderPagedList("ol.card-grid", "Show more", async (limit) =>
    groups.slice(0, limit).map((group) => (group[0].cluster_id ? renderClusterCard(group) : renderEntryCard(group[0]))),
  );
  const hint = renderHint("Customers' corrections that the device cannot verify wait here.");
  return [
    renderPageHeader(
      "Review",
      entries.length && createElement("span.muted", null, formatCount(entries.length, "photo")),
    ),
    list ?? renderEmptyState("Nothing waits for review", hint),
  ];
}

/** Store entries as samples, and refresh the page. @param {Api.AcceptReviewEntriesBody} request */
const acceptEntries = (request) => navigateAfter(applyChange("AcceptReviewEntries", request));

/** Remove entries from the queue, and refresh the page. @param {number[]} entryIds */
const rejectEntries = (entryIds) => navigateAfter(applyChange("RejectReviewEntries", { entry_ids: entryIds }));

/** Open the dialog that accepts entries as any class, or as a new one. @param {number[]} entryIds */
const openLabelPicker = (entryIds) =>
  openClassPicker({
    title: `Label ${formatCount(entryIds.length, "photo")}`,
    allowNewClass: true,
    onSelect: (label) => acceptEntries({ entry_ids: entryIds, label }),
  });

/** Return the image of an entry. @param {Api.ReviewEntry} entry */
const renderEntryImage = ({ id }) =>
  renderLazyImage(
    `review ${id}`,
    (options) => callApi("GetReviewImage", { entry_id: id }, options),
    `Review entry ${id}`,
  );

/** Return an item's label, or "unknown". @param {Api.ReviewItem} item */
const formatItemLabel = ({ label, is_unknown: isUnknown }) =>
  isUnknown ? "unknown" : label === BACKGROUND_LABEL ? "not food" : label;

/** Return the card of similar items, which are labelled or rejected together. @param {Api.ReviewEntry[]} entries */
function renderClusterCard(entries) {
  function getSelectedIds() {
    const entryIds = entries.map(({ id }) => id).filter((id) => !excludedIds.has(id));
    if (!entryIds.length) throw new ConsoleError("EMPTY_SELECTION", "tick at least one photo");
    return entryIds;
  }

  /** @param {Api.ReviewEntry} entry */
  function renderTile(entry) {
    const checkbox = createElement("input", {
      type: "checkbox",
      name: `${entry.id}`,
      checked: !excludedIds.has(entry.id),
    });
    checkbox.onchange = () => excludedIds[checkbox.checked ? "delete" : "add"](entry.id);
    return createElement("li", null, createElement("label.tile", null, renderEntryImage(entry), checkbox));
  }

  // The look-alikes that are left of a labelled cluster are selected, for their own label.
  if (entries.every(({ id }) => excludedIds.has(id))) for (const { id } of entries) excludedIds.delete(id);
  /** @type {Map<string, number>} */
  const countByLabel = new Map();
  for (const { label, confidence } of entries.flatMap(({ predicted }) => predicted))
    if (confidence >= MIN_SUGGESTION_CONFIDENCE) countByLabel.set(label, (countByLabel.get(label) ?? 0) + 1);
  const suggestionButtons = [...countByLabel]
    .sort((first, second) => second[1] - first[1])
    .slice(0, MAX_SUGGESTED_LABELS)
    .map(([label]) =>
      renderButton("", renderName(`Accept as “${label}”`), () => acceptEntries({ entry_ids: getSelectedIds(), label })),
    );
  return createElement(
    "li.card.stack",
    null,
    createElement("h2", null, entries.length > 1 ? `${entries.length} similar items` : "An uncertain item"),
    createElement("ul.tile-grid.compact", null, entries.map(renderTile)),
    renderHint(joinDetails(entries.length > 1 && "Untick any that differ", formatDateTime(entries.at(-1)?.time))),
    createElement(
      "div.row.grow-children",
      null,
      renderButton("primary", "Label", () => openLabelPicker(getSelectedIds())),
      renderButton("text-danger", "Reject", () => rejectEntries(getSelectedIds())),
      suggestionButtons,
    ),
  );
}

/** Return the card of a correction or a whole tray. @param {Api.ReviewEntry} entry */
function renderEntryCard(entry) {
  const { id, predicted, claimed, price_difference: priceDifference, currency } = entry;
  const isCorrection = entry.change_id > 0;
  const acceptedItems = isCorrection ? claimed : predicted;
  const boxes = acceptedItems.map(
    (item) =>
      entry.is_tray &&
      createElement(
        "div.review-box",
        { style: computeBoxStyle(parseBox(item.box), entry) },
        renderName(formatItemLabel(item)),
      ),
  );
  /** @param {string} title @param {string[]} labels */
  const renderItems = (title, labels) => [
    createElement("dt", null, title),
    createElement("dd", null, renderName(labels.join(", ") || "no items")),
  ];
  const canAccept = !acceptedItems.some((item) => item.is_unknown);
  return createElement(
    "li.card.stack",
    null,
    createElement("h2", null, REASON_TITLES[entry.reason] ?? "Waits for review"),
    setAspectRatio(createElement("div.review-image", null, renderEntryImage(entry), boxes), entry),
    createElement(
      "dl",
      null,
      renderItems(
        "Device",
        predicted.map((item) => (item.is_unknown ? "unknown" : `${item.label} ${formatPercent(item.confidence)}`)),
      ),
      isCorrection && renderItems("Customer", claimed.map(formatItemLabel)),
    ),
    Number(priceDifference) !== 0 &&
      renderNotice(
        "warning",
        `The customer's version costs ${formatPrice(priceDifference.replace("-", ""), currency)} ${Number(priceDifference) < 0 ? "less" : "more"}.`,
      ),
    renderHint(joinDetails(formatDateTime(entry.time), entry.actor)),
    createElement(
      "div.row.grow-children",
      null,
      canAccept && renderButton("primary", "Accept", () => acceptEntries({ entry_ids: [id] })),
      entry.is_tray
        ? renderButton("", "Edit tray", () => openEntryInTrayEditor(entry, acceptedItems))
        : renderButton("", "Label", () => openLabelPicker([id])),
      renderButton("text-danger", "Reject", () => rejectEntries([id])),
    ),
  );
}

/**
 * Open the tray editor on a tray's `items` or its unsaved edit, to accept the result.
 * @param {Api.ReviewEntry} entry
 * @param {Api.ReviewItem[]} items
 */
async function openEntryInTrayEditor({ id, width, height }, items) {
  const blob = await callApi("GetReviewImage", { entry_id: id });
  const url = URL.createObjectURL(blob);
  /** @type {FormDraft<Api.ItemPayload[]>} */
  const storedDraft = new FormDraft(`review ${id}`);
  openTrayEditor({
    title: "Edit the tray",
    image: { url, width, height, blob },
    items:
      storedDraft.read() ??
      items.map((item) => ({ box: parseBox(item.box), label: item.is_unknown ? "" : item.label })),
    submitText: "Accept tray",
    onEdit: (editedItems) => storedDraft.write(toLabelledBoxes(editedItems)),
    onSubmit: (editedItems) => acceptEntries({ entry_ids: [id], items: toLabelledBoxes(editedItems) }),
  }).addEventListener("close", () => URL.revokeObjectURL(url));
}
