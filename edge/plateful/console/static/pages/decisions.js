/** @file The search of past decisions: what a kiosk charged, at which prices, and why. */

import { callApi } from "../api.js";
import { BACKGROUND_LABEL } from "../class-list.js";
import { createElement, setChildren } from "../dom.js";
import { formatPageUrl, navigateTo } from "../navigation.js";
import { renderPagedList } from "../paged-list.js";
import { formatCount, formatDateTime, formatEnumName, formatPercent, formatPrice, joinDetails } from "../text.js";
import { renderLazyImage } from "../thumbnails.js";
import {
  createActionHandler,
  renderEmptyState,
  renderError,
  renderField,
  renderHint,
  renderName,
  renderNotice,
  renderRowText,
} from "../ui.js";
import { renderHistoryHeader } from "./history.js";

/** A search for a time also matches this many minutes either side, as a receipt has another clock. A heuristic. */
const TIME_MARGIN_MINUTES = 5;
const timeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
/** The ids of the expanded decisions. Module state, so that a refresh keeps them. @type {Set<string>} */
const expandedIds = new Set();

/**
 * Return the range of a search for a local `date`, a `time` of day (by default today's), or both.
 * @param {string} date
 * @param {string} time
 */
function computeTimeRange(date, time) {
  if (!date && !time) return {};
  const since = date ? new Date(`${date}T00:00`) : new Date();
  const [hours, minutes] = (time || "00:00").split(":").map(Number);
  since.setHours(hours, minutes - (time ? TIME_MARGIN_MINUTES : 0), 0, 0);
  const before = new Date(since);
  if (time) before.setTime(since.getTime() + (2 * TIME_MARGIN_MINUTES + 1) * 60_000);
  else before.setDate(before.getDate() + 1);
  return { since: since.toJSON(), before: before.toJSON() };
}

/** Return the page, with the results for the query parameters `id`, `date`, `time` and `price`. @type {PageRenderer} */
export async function renderDecisionsPage(query) {
  const [id, date, time, price] = ["id", "date", "time", "price"].map((name) => query.get(name)?.trim() ?? "");
  const inputs = {
    Date: createElement("input", { name: "date", type: "date", value: date, max: "9998-01-01" }),
    [`Time, ± ${TIME_MARGIN_MINUTES} min`]: createElement("input", { name: "time", type: "time", value: time }),
    Price: createElement("input", { name: "price", inputMode: "decimal", value: price }),
    "Transaction or id": createElement("input", { name: "id", value: id, autocapitalize: "off" }),
  };
  const submitSearch = () =>
    navigateTo(
      formatPageUrl("decisions", Object.fromEntries(Object.values(inputs).map((input) => [input.name, input.value]))),
    );
  const form = createElement(
    "form.search-form",
    { role: "search", onsubmit: createActionHandler(submitSearch) },
    Object.entries(inputs).map(([title, input]) => renderField(title, input)),
    createElement("button.primary", null, "Search"),
  );
  const [gapNotices, extentHint] = [createElement("div.stack"), renderHint()];

  /** @param {number} limit */
  async function loadRows(limit) {
    const response = await callApi("ListDecisions", { limit, id, price, ...computeTimeRange(date, time) });
    setChildren(gapNotices, response.gaps.map(renderGapNotice));
    setChildren(
      extentHint,
      response.oldest_time ? `The log starts on ${formatDateTime(response.oldest_time)}.` : "The log is empty.",
    );
    return response.decisions.map(renderDecisionRow);
  }

  const results = await renderPagedList("ol.history.card", "Show older decisions", loadRows).catch(renderError);
  return [
    renderHistoryHeader("#decisions"),
    createElement("div.stack", null, form, gapNotices, results ?? renderEmptyState("No decision matches", extentHint)),
  ];
}

/** Return the notice of an interval in which decisions were not logged. @param {Api.DecisionGap} gap */
const renderGapNotice = (gap) =>
  renderNotice(
    "warning",
    `Not in the log: ${formatCount(gap.dropped_count, "decision")} from ${formatDateTime(gap.start_time)} to ${formatDateTime(gap.end_time)}.`,
  );

/** Return an item's label, with its quantity unless that is 1. @param {Api.DecisionItem} item */
function formatItemName({ label, quantity }) {
  if (label === BACKGROUND_LABEL) return "Not food";
  return `${quantity === 1 || !label ? "" : `${quantity} × `}${label || "Unknown"}`;
}

/** Return the items of a decision on one line. @param {Api.Decision} decision */
const formatItemNames = ({ items }) => items.map(formatItemName).join(", ") || "No items";

/** Return whether a correction was applied or queued. @param {Api.Decision} correction */
const formatOutcome = ({ queued, change_id: changeId }) =>
  `${queued ? "queued for review" : "applied"} by change ${changeId}`;

/** Return the row of one decision, which expands to its details. @param {Api.Decision} decision */
function renderDecisionRow(decision) {
  const summary = createElement(
    "summary.list-item",
    null,
    renderRowText(
      renderName(formatItemNames(decision)),
      joinDetails(
        timeFormat.format(new Date(decision.time ?? 0)),
        decision.transaction_id,
        decision.method === "Correct" && "a correction",
        decision.caller.endsWith(" as technician") && "from the console",
        decision.corrections.length && "corrected",
      ),
      decision.needs_review &&
        createElement(
          "span.warning-text",
          null,
          joinDetails("Needed review", ...decision.review_reasons.map(formatEnumName)),
        ),
    ),
    createElement("b", null, formatPrice(decision.price, decision.currency)),
  );
  const details = createElement("details", { open: expandedIds.has(decision.id) }, summary);
  const updateDetails = () => {
    expandedIds[details.open ? "add" : "delete"](decision.id);
    if (details.open && details.children.length === 1) details.append(renderDecisionDetails(decision));
  };
  details.ontoggle = updateDetails;
  updateDetails();
  return createElement("li", null, details);
}

/** Return a decision's items, corrections, context and retained images. @param {Api.Decision} decision */
function renderDecisionDetails(decision) {
  const { id, currency } = decision;
  const images = Array.from({ length: decision.image_count }, (_, index) =>
    renderLazyImage(
      `decision ${id} ${index}`,
      (options) => callApi("GetDecisionImage", { decision_id: id, index }, options),
      `Photo ${index + 1} of the decision`,
    ),
  );
  const context = joinDetails(
    decision.method === "Correct" ? formatOutcome(decision) : `${formatPercent(decision.confidence)} confident`,
    `sent by ${decision.caller} to ${decision.device_name}`,
    decision.camera && `camera “${decision.camera}”`,
    decision.menu && `menu “${decision.menu}”`,
    `release ${decision.release}`,
    `id ${id}`,
    decision.overridden_decision_id && `corrects ${decision.overridden_decision_id}`,
  );
  return createElement(
    "div.stack",
    null,
    decision.items.map((item) => renderItem(item, currency)),
    decision.corrections.map((correction) =>
      renderNotice(
        "warning",
        joinDetails(
          `Corrected to ${formatItemNames(correction)}`,
          formatPrice(correction.price, correction.currency),
          `by ${correction.caller}, ${formatDateTime(correction.time)}`,
          formatOutcome(correction),
        ),
      ),
    ),
    createElement("div.image-gallery", null, images),
    renderHint(context),
  );
}

/**
 * Return one item, with its candidates and the origin of its price.
 * @param {Api.DecisionItem} item
 * @param {string} currency
 */
function renderItem(item, currency) {
  const { price, current_price: currentPrice = price, price_change: change } = item;
  return renderRowText(
    createElement(
      "b",
      null,
      joinDetails(
        formatItemName(item),
        item.label ? formatPrice(price, currency) || "no price" : formatEnumName(item.unknown_reason),
      ),
    ),
    item.candidates.map(({ label, confidence }) => `${label} ${formatPercent(confidence)}`).join(", "),
    joinDetails(
      change &&
        `Price set by change ${change.change_id}${change.old_value && `, from ${change.old_value}`}, by ${change.actor}, ${formatDateTime(change.time)}`,
      currentPrice !== price && `now ${currentPrice || "no price"}`,
    ),
  );
}
