/** @file The side of the Teach page: requests in progress, their reports, and tips until there is one. */

import { callApi } from "../api.js";
import { createElement, setChildren } from "../dom.js";
import { resultEvents, sendingDrafts, teachResults } from "../draft-requests.js";
import { draftEvents } from "../drafts.js";
import { formatCount } from "../text.js";
import { renderDaemonMessage, renderHint, showToast } from "../ui.js";
import { renderTeachReport } from "./learn-report.js";

/** @import {Draft} from "../drafts.js" */
/** @import {TeachResult} from "../draft-requests.js" */

/** @type {Record<string, [title: string, ...tips: string[]]>} By a draft's mode. */
const TIPS = {
  dish: [
    "Good photos",
    "Take them where the kiosk stands, in its light.",
    "Change the angle, the portion and the plate between them.",
    "Keep the food in the middle. If other food is in view, draw a box, or teach the whole tray.",
  ],
  tray: [
    "Good trays",
    "Give every food its own box. What has no box is learnt as not food.",
    "Box what is charged as one item: a whole plate, or each food on it.",
    "Change the foods and their positions between trays.",
  ],
  name: [
    "Good names",
    "Name the dish as a menu would. For a code or a brand, describe what the camera sees.",
    "English descriptions work best.",
    "Packaged goods need photos.",
  ],
};

/** @type {AbortSignal | undefined} That of the latest Teach page. */
let pageSignal;

/** Return what `draft` has, such as "5 photos of “Soup”". @param {Draft} draft */
export function describeDraft({ mode, label, images }) {
  if (mode === "tray") return formatCount(images.length, "tray");
  if (mode === "name") return `“${label}” by name`;
  return `${formatCount(images.length, "photo")} ${label ? `of “${label}”` : "with no name"}`;
}

/** Show a toast with the summary of `result`. @param {TeachResult} result */
function showResultToast({ change, skippedFiles }) {
  const skippedText = skippedFiles.length > 0 && ` ${formatCount(skippedFiles.length, "file")} skipped.`;
  const link = pageSignal?.aborted && createElement("a.button.text-button", { href: "#teach" }, "Report");
  showToast("success", [renderDaemonMessage(change.summary), skippedText], link);
}

resultEvents.addEventListener("result", () => pageSignal?.aborted && showResultToast(teachResults[0]));

/**
 * Return the column of results, which updates itself until `signal` aborts.
 * @param {object} page
 * @param {AbortSignal} page.signal
 * @param {() => Draft} page.getDraft
 * @param {() => Promise<Api.Class[]>} page.reloadClasses
 * @param {(label: string) => void} page.onAddImages
 */
export function renderResultColumn({ signal, getDraft, reloadClasses, onAddImages }) {
  if (!signal.aborted) pageSignal = signal;
  const progressList = createElement("div.stack", { role: "status" });
  const reportList = createElement("div.stack");
  const tipsCard = createElement("section.card.stack");
  /** @type {Map<TeachResult, HTMLElement>} */
  const reports = new Map();

  function updateColumn() {
    const progressCards = [...sendingDrafts].map((draft) =>
      createElement(
        "div.card.progress",
        null,
        createElement("b.skeleton", null, `Teaching ${describeDraft(draft)}…`),
        renderHint(
          draft.mode === "name"
            ? "The first new name can take minutes, while the device downloads a model."
            : "You can go on with the next one.",
        ),
      ),
    );
    setChildren(progressList, progressCards);
    for (const [result, element] of reports) if (!teachResults.includes(result)) element.remove();
    const [title, ...tips] = TIPS[getDraft().mode];
    tipsCard.hidden = teachResults.length + sendingDrafts.size > 0;
    const tipList = createElement(
      "ul.tips",
      null,
      tips.map((tip) => createElement("li", null, tip)),
    );
    setChildren(tipsCard, createElement("h2", null, title), tipList);
  }

  /** Add the report of each result that has none. */
  async function addReports() {
    const classes = await reloadClasses();
    for (const result of signal.aborted ? [] : teachResults.toReversed()) {
      if (reports.has(result)) continue;
      const report = renderTeachReport(result, classes, onAddImages);
      result.wasShown = true;
      reports.set(result, report);
      reportList.prepend(report);
    }
    updateColumn();
  }

  /** Show the newest result. It takes the focus, unless the technician has started on something else. */
  async function showNewResult() {
    const [result] = teachResults;
    await addReports();
    const report = reports.get(result);
    const { label, images } = getDraft();
    if (!report || label || images.length || document.querySelector("dialog[open], input:read-write:focus")) {
      return showResultToast(result);
    }
    report.focus({ preventScroll: true });
    report.scrollIntoView({ block: "nearest" });
  }

  /** Show the results from before this visit, which can have been undone or redone on another page. */
  async function showEarlierResults() {
    for (const result of teachResults) {
      const outcome = await callApi("GetRequestOutcome", { request_id: result.requestId }).catch(() => null);
      if (outcome?.change) result.isUndone = outcome.change.undone_by > 0;
    }
    await addReports();
  }

  draftEvents.addEventListener("change", updateColumn, { signal });
  resultEvents.addEventListener("result", showNewResult, { signal });
  updateColumn();
  if (teachResults.length) showEarlierResults();
  return createElement("div.stack", null, progressList, reportList, tipsCard);
}
