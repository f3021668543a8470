/** @file The views of a bill: whether it needs review and why, its items and its totals. */

import { createElement } from "../dom.js";
import { formatClassUrl } from "../navigation.js";
import { formatCount, formatPercent, formatPrice } from "../text.js";
import { renderButton, renderHint, renderName } from "../ui.js";
import { describePrediction, formatConfidence, renderMatches } from "./prediction.js";

/** @type {Record<string, string>} The explanation of each ReviewReason of kiosk.proto. */
const REVIEW_REASON_MESSAGES = {
  REVIEW_REASON_UNKNOWN_ITEM: "An item is unknown.",
  REVIEW_REASON_UNCERTAIN_ITEM: "An item’s label may be wrong.",
  REVIEW_REASON_UNCERTAIN_COUNT: "An item may be missing or counted twice.",
  REVIEW_REASON_ITEM_CUT_OFF: "An item is cut off by the edge of the photo.",
  REVIEW_REASON_DARK_IMAGE: "The photo is too dark.",
  REVIEW_REASON_OVEREXPOSED_IMAGE: "The photo is too bright.",
  REVIEW_REASON_BLURRED_IMAGE: "The photo is blurred.",
  REVIEW_REASON_OCCLUDED_IMAGE: "Something blocks the view.",
  REVIEW_REASON_MISSING_PRICE: "A class has no price.",
  REVIEW_REASON_EMPTY_TRAY_UNCONFIRMED: "No food was found, but it is not recognised as an empty tray.",
  REVIEW_REASON_UNEXPLAINED_CHANGE: "The photos differ where no item was found, as with a hand.",
  REVIEW_REASON_SHELF_MISMATCH: "The photos do not seem to be the same view of the same shelf.",
  REVIEW_REASON_BACKGROUND_CONFLICT:
    "Something that looks like a class is left out, as it was taught as not food or had no box on a tray.",
};

/** Return a link for each distinct class of `entries` that has no price. @param {Array<Api.Item | Api.ClassCount>} entries */
export function renderPriceLinks(entries) {
  const labels = new Set(entries.flatMap(({ label, attributes }) => (label && !attributes?.price ? [label] : [])));
  return [...labels].map((label) => [
    " ",
    createElement("a", { href: formatClassUrl(label) }, "Price ", renderName(`“${label}”`)),
  ]);
}

/**
 * Return the banner that says whether a result needs review, and why.
 * @param {Pick<Api.Totals, "confidence" | "needs_review" | "review_reasons">} result
 * @param {Record<string, Content>} details What follows the explanation of a reason.
 */
export function renderReviewStatus({ confidence, needs_review: needsReview, review_reasons: reasons }, details) {
  const title = createElement(
    "div.row.justify-between",
    null,
    createElement("h2", null, needsReview ? "Needs review" : "No review needed"),
    createElement("span", null, `Confidence ${formatPercent(confidence)}`),
  );
  const rows = reasons.map((reason) =>
    createElement("li", null, REVIEW_REASON_MESSAGES[reason] ?? reason, details[reason]),
  );
  return createElement(
    `div.assessment.review-status.${needsReview ? "warning" : "success"}`,
    null,
    title,
    rows.length > 0 && createElement("ul", null, rows),
  );
}

/** Return the row with the count and the price of `totals`. @param {Api.Totals} totals */
export const renderTotals = ({ count, unknown, price, currency, price_incomplete: isIncomplete }) =>
  createElement(
    "div.row.justify-between.totals",
    null,
    createElement("b", null, formatCount(count, "item"), unknown > 0 && `, ${unknown} unknown`),
    Number(price) !== 0 &&
      createElement(
        "span",
        null,
        isIncomplete ? "Total so far " : "Total ",
        createElement("b", null, formatPrice(price, currency)),
      ),
  );

/** Return the details of the review reasons of a bill, which name its items. @param {Api.Item[]} items */
function renderReasonDetails(items) {
  const unknownNumbers = items.flatMap(({ label }, index) => (label ? [] : [index + 1]));
  const [leastCertain] = items.filter(({ label }) => label).toSorted((a, b) => a.confidence - b.confidence);
  return {
    REVIEW_REASON_UNKNOWN_ITEM: ` See ${unknownNumbers.length > 1 ? "boxes" : "box"} ${unknownNumbers.join(", ")}.`,
    REVIEW_REASON_UNCERTAIN_ITEM: leastCertain && ` Box ${items.indexOf(leastCertain) + 1} is the least certain.`,
    REVIEW_REASON_MISSING_PRICE: renderPriceLinks(items),
    REVIEW_REASON_BACKGROUND_CONFLICT: [
      " ",
      createElement("a", { href: formatClassUrl("background") }, "Check what is taught as not food"),
    ],
  };
}

/**
 * Return a tray's bill. Each row expands to the item's attributes and nearest samples.
 * @param {Api.ClassifyItemsResponse} bill
 * @param {(index: number) => void} [onCorrect] Without it, the rows do not expand.
 */
export function renderBill({ items, totals }, onCorrect) {
  const rows = items.map((item, index) => {
    const content = [
      createElement(item.label ? "b.badge" : "b.badge.unknown", null, `${index + 1}`),
      createElement("span.list-item-text", null, renderName(item.label ?? "Unknown")),
      item.label && [
        createElement("span.percentage", null, formatConfidence(item)),
        createElement("span.price", null, item.attributes?.price),
      ],
    ];
    if (!onCorrect) return createElement("div.list-item", null, content);
    const correctButton = renderButton("", `Correct item ${index + 1}`, () => onCorrect(index));
    const details = createElement(
      "div.stack",
      null,
      renderHint(describePrediction(item)),
      renderMatches(item),
      correctButton,
    );
    return createElement("details", null, createElement("summary.list-item", null, content), details);
  });
  return createElement(
    "div.card.bill",
    null,
    totals && renderReviewStatus(totals, renderReasonDetails(items)),
    rows,
    totals && renderTotals(totals),
  );
}
