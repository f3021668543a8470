/** @file The classes by their problem rate at the kiosk, worst first, each with its remedy. */

import { callApi } from "../api.js";
import { fetchAllClasses } from "../class-list.js";
import { createElement } from "../dom.js";
import { formatClassUrl, formatPageUrl, refreshPage } from "../navigation.js";
import { formatPercent, joinDetails } from "../text.js";
import { renderThumbnail } from "../thumbnails.js";
import { renderDaemonMessage, renderEmptyState, renderHint, renderName, renderNotice, renderRowText } from "../ui.js";
import { renderClassesHeader } from "./classes.js";

/** The periods that can be selected, by their number of days. */
const PERIOD_TITLES = { 1: "Today", 7: "Last 7 days", 30: "Last 30 days" };

let dayCount = 7;

/** Return the page. @type {PageRenderer} */
export async function renderClassStatisticsPage() {
  const [statistics, classes] = await Promise.all([
    callApi("ListClassStatistics", { days: dayCount }),
    fetchAllClasses(),
  ]);
  const classById = new Map(classes.map((classInfo) => [classInfo.id, classInfo]));
  const periodSelect = createElement(
    "select",
    { "aria-label": "Period" },
    Object.entries(PERIOD_TITLES).map(([value, title]) => new Option(title, value, false, Number(value) === dayCount)),
  );
  periodSelect.onchange = () => {
    dayCount = Number(periodSelect.value);
    refreshPage();
  };
  // A removed class has no remedy, so it follows the others.
  const cards = statistics
    .toSorted((first, second) => Number(classById.has(second.class_id)) - Number(classById.has(first.class_id)))
    .map((entry) => renderStatisticsCard(entry, classById.get(entry.class_id)));
  return [
    renderClassesHeader("#statistics"),
    createElement(
      "div.stack",
      null,
      createElement(
        "div.row",
        null,
        periodSelect,
        renderHint("The share of items that were unknown, flagged, corrected or missed."),
      ),
      cards.length
        ? createElement("ol.card-grid", null, cards)
        : renderEmptyState("No kiosk has classified anything in this period"),
    ),
  ];
}

/**
 * Return the URLs of the pages on which a class's remedy is applied, by title.
 * @param {Api.ClassStatistics} statistics
 * @returns {Record<string, string>}
 */
function getRemedyUrls({ remedy, class_id: classId, label, corrected_to: correctionCounts }) {
  const addPhotos = { "Add photos": formatPageUrl("teach", { label }) };
  switch (remedy) {
    case "REMEDY_ADD_SAMPLES":
      return addPhotos;
    case "REMEDY_SEPARATE_CLASSES": {
      const otherLabel = correctionCounts.find((count) => count.class_id)?.label;
      return {
        ...addPhotos,
        ...(otherLabel && { [`Add photos of “${otherLabel}”`]: formatPageUrl("teach", { label: otherLabel }) }),
        "Check or merge": formatClassUrl(classId),
      };
    }
    case "REMEDY_SET_PRICE":
      return { "Set the price": formatClassUrl(classId) };
    case "REMEDY_ADD_TO_MENU":
      return { "Edit the menus": "#menus" };
    case "REMEDY_TEACH_TRAYS":
      return { "Teach a tray": formatPageUrl("teach", { mode: "tray" }) };
    case "REMEDY_CHECK_CAMERA":
      return { "See the decisions": "#decisions" };
    default:
      return {};
  }
}

/**
 * Return the card of one class. `classInfo` is undefined if it was removed.
 * @param {Api.ClassStatistics} statistics
 * @param {Api.Class} [classInfo]
 */
function renderStatisticsCard(statistics, classInfo) {
  const { label, charged, unknown, flagged, corrected, missed, remedy_description: remedyDescription } = statistics;
  const counts = Object.entries({ charged, unknown, flagged, corrected, missed });
  const remedyLinks = Object.entries(getRemedyUrls(statistics)).map(([title, href]) =>
    createElement("a.button", { href }, title),
  );
  return createElement(
    "li.card.stack",
    null,
    createElement(
      "a.list-item",
      { href: formatClassUrl(statistics.class_id) },
      renderThumbnail(classInfo?.first_sample_id),
      renderRowText(
        createElement("b", null, renderName(label)),
        joinDetails(...counts.map(([name, count]) => count && `${count} ${name}`), !classInfo && "no longer a class"),
      ),
      createElement("b", null, formatPercent(statistics.problem_rate)),
    ),
    remedyDescription && renderNotice("warning", renderDaemonMessage(remedyDescription)),
    classInfo && createElement("div.row", null, remedyLinks),
  );
}
