/** @file The report of a Teach request: an assessment of each class, and the recommended action. */

import { findClass, isFoodClass, renderClassSummary } from "../class-list.js";
import { createElement, setChildren } from "../dom.js";
import { formatClassUrl } from "../navigation.js";
import { formatCount, formatPercent, joinDetails } from "../text.js";
import { renderThumbnail } from "../thumbnails.js";
import { applyChange, renderButton, renderHint, renderMessage, renderName } from "../ui.js";

/** @import {TeachResult} from "../draft-requests.js" */
/** @typedef {[severity: "success" | "warning", title: string, advice: string]} Assessment */

// The thresholds of the table "The Learn report" in docs/teach-and-try.md.
/** The number of distinct samples that a class needs to be reported as "Recognised". */
export const RECOMMENDED_SAMPLE_COUNT = 5;
/** The number of distinct samples from which more are no longer recommended against a confusion. */
const SATURATION_SAMPLE_COUNT = 20;
/** The minimum recall of "Recognised". */
const HIGH_RECALL = 0.9;
/** The minimum recall of "Sometimes confused". */
const MEDIUM_RECALL = 0.5;

/**
 * Return the assessment of a class, which says whether more images would help.
 * @param {Api.ClassReport} classReport
 * @param {number} sampleCount Without duplicates.
 * @param {number} classCount Without the background class.
 * @returns {Assessment}
 */
export function assessClass(classReport, sampleCount, classCount) {
  const { expected_recall: recall, confused_with: confusions } = classReport;
  const missingCount = RECOMMENDED_SAMPLE_COUNT - sampleCount;
  const addImagesMessage = `More photos would help: add ${missingCount} more, from other angles.`;
  if (classCount < 2) {
    const recommendation = missingCount > 0 ? addImagesMessage : "It has enough photos for a start.";
    return ["success", "Taught", `It is the only class, so nothing can be confused with it yet. ${recommendation}`];
  }
  if (recall === undefined)
    return [
      "warning",
      "Taught, but not checked",
      missingCount > 0 ? addImagesMessage : "More photos would help: these all show one scene.",
    ];
  if (recall >= HIGH_RECALL) {
    return missingCount > 0
      ? ["warning", "Recognised so far", addImagesMessage]
      : ["success", "Recognised", "More photos are not needed, unless it looks different at the kiosk."];
  }
  const title = recall >= MEDIUM_RECALL ? "Sometimes confused" : "Not recognised yet";
  if (confusions.length === 0) {
    const unknownTitle = recall >= MEDIUM_RECALL ? "Sometimes unknown" : title;
    return ["warning", unknownTitle, "More photos would help: the kiosk would often answer “unknown”."];
  }
  const confusedLabel = `“${confusions[0].label}”`;
  if (sampleCount < SATURATION_SAMPLE_COUNT) {
    return ["warning", title, `More photos would help: add some that show how it differs from ${confusedLabel}.`];
  }
  return [
    "warning",
    title,
    `More photos are unlikely to help. Merge it with ${confusedLabel} if they are one dish, or keep the two off the same menu.`,
  ];
}

/**
 * The title and the advice for each NameStatus of technician.proto that is not sufficient.
 * @type {Record<string, [string, string]>}
 */
const NAME_PROBLEMS = {
  NAME_STATUS_UNRECOGNIZED: [
    "The name is not enough",
    "It does not say what the dish looks like. Teach it again with a description in English, or add photos.",
  ],
  NAME_STATUS_AMBIGUOUS: ["Too like another class", "Add photos of both, or forget the one that is no longer sold."],
  NAME_STATUS_UNAVAILABLE: ["The name cannot be used", "Teach it again, or add photos."],
};

/** Return the banner of an assessment. @param {Assessment} assessment */
const renderAssessment = ([severity, title, advice]) =>
  createElement(`div.assessment.${severity}`, null, createElement("h2", null, title), createElement("p", null, advice));

/**
 * Return a titled list of rows, or nothing if there are none.
 * @param {string} title
 * @param {Content[]} rows
 */
const renderSection = (title, rows) =>
  rows.length > 0 && createElement("div", null, createElement("h3", null, title), rows);

/** Return the list of the files that were skipped. @param {string[]} messages */
export const renderSkippedFiles = (messages) =>
  messages.length > 0 &&
  createElement(
    "div.notice.warning.skipped-files",
    { role: "alert" },
    createElement("b", null, `${formatCount(messages.length, "file")} skipped`),
    createElement(
      "ul",
      null,
      messages.map((message) => createElement("li", null, renderMessage(message))),
    ),
  );

/**
 * Return a row that links to the class `label`, if it still exists.
 * @param {Api.Class[]} classes
 * @param {string} label
 * @param {Content} [trailingContent]
 */
function renderClassLink(classes, label, trailingContent) {
  const classInfo = findClass(classes, label);
  const content = classInfo
    ? renderClassSummary(classInfo)
    : createElement("b.list-item-text", null, renderName(label));
  return createElement("a.list-item", { href: formatClassUrl(label) }, content, trailingContent);
}

/**
 * Return the report of `result`.
 * @param {TeachResult} result
 * @param {Api.Class[]} classes
 * @param {(label: string) => void} onAddImages
 */
export function renderTeachReport(result, classes, onAddImages) {
  const { change, learnResponse, nameReports = [], trayCount, skippedFiles } = result;
  const reportElement = createElement("article.card.stack", { tabIndex: -1, "aria-label": "Result" });
  const showUndone = () =>
    setChildren(
      reportElement,
      createElement("h2", null, "Undone"),
      renderHint("History can redo it."),
      renderSkippedFiles(skippedFiles),
    );
  if (result.isUndone) return showUndone();

  async function undoChange() {
    await applyChange("Undo", { change_id: change.id });
    result.isUndone = true;
    showUndone();
  }

  const label = (learnResponse?.classes ?? nameReports)[0]?.label;
  const flags = learnResponse?.flags ?? [];
  const buttonRow = createElement(
    "div.row",
    null,
    createElement("a.button.primary", { href: trayCount ? "#try?mode=tray" : "#try?mode=dish" }, "Try it"),
    !trayCount && label && renderButton("", "Add photos", () => onAddImages(label)),
    renderButton("", "Undo", undoChange, { "aria-label": "Undo this change" }),
  );
  return setChildren(
    reportElement,
    learnResponse &&
      (trayCount ? renderTrayReport(learnResponse, trayCount, classes) : renderDishReport(learnResponse, classes)),
    renderNameReport(nameReports, classes),
    renderSkippedFiles(skippedFiles),
    renderSection(
      "Worth a look",
      flags.map((flag) => renderFlaggedSample(flag, flags)),
    ),
    buttonRow,
  );
}

/**
 * @param {Api.LearnResponse} response
 * @param {Api.Class[]} classes
 */
function renderDishReport({ classes: [classReport], flags }, classes) {
  if (!classReport || !isFoodClass(classReport)) {
    return renderAssessment([
      "success",
      "Taught as background",
      "What these photos show is not counted as food on a tray.",
    ]);
  }
  const { label, samples: sampleCount, expected_recall: recall, confused_with: confusions } = classReport;
  const duplicateIds = new Set(
    flags.filter((flag) => flag.kind === "DUPLICATE" && flag.other_label === label).map((flag) => flag.sample_id),
  );
  const classCount = classes.filter((classInfo) => isFoodClass(classInfo) && classInfo.label !== label).length + 1;
  const recallSection =
    recall !== undefined &&
    createElement(
      "div",
      null,
      createElement(
        "div.row.justify-between",
        null,
        createElement("span", null, "Expected to be charged"),
        createElement("b", null, formatPercent(recall)),
      ),
      createElement("meter", { value: recall, "aria-label": "Expected recall" }),
    );
  return [
    renderAssessment(assessClass(classReport, sampleCount - duplicateIds.size, classCount)),
    renderClassLink(classes, label),
    recallSection,
    renderSection(
      "Confused with",
      confusions.map(({ label, share }) =>
        renderClassLink(classes, label, createElement("b", null, formatPercent(share))),
      ),
    ),
  ];
}

/**
 * @param {Api.LearnResponse} response
 * @param {number} trayCount
 * @param {Api.Class[]} classes
 */
function renderTrayReport(response, trayCount, classes) {
  const classReports = response.classes.filter(isFoodClass);
  const itemCount = classReports.reduce((count, { added }) => count + added, 0);
  const classCount = classes.filter(isFoodClass).length;
  const advice = itemCount
    ? `Each box is now a photo of a class: ${itemCount} in all. More trays make bills more accurate.`
    : "With no boxes, nothing that is shown counts as food.";
  const rows = classReports.map((report) => {
    const [, title] = assessClass(report, report.samples, classCount);
    const text = [
      createElement("b", null, renderName(report.label)),
      createElement("small", null, joinDetails(`${report.added} added`, formatCount(report.samples, "photo"), title)),
    ];
    const thumbnail = renderThumbnail(findClass(classes, report.label)?.first_sample_id);
    return createElement(
      "a.list-item",
      { href: formatClassUrl(report.label) },
      thumbnail,
      createElement("span.list-item-text", null, text),
    );
  });
  return [
    renderAssessment(["success", `Taught ${formatCount(trayCount, "tray")}`, advice]),
    renderSection("Classes", rows),
  ];
}

/**
 * @param {Api.NameReport[]} reports Of the class that was taught, and then of others that now need photos.
 * @param {Api.Class[]} classes
 */
function renderNameReport([report, ...otherReports], classes) {
  if (!report) return null;
  const problem = NAME_PROBLEMS[report.status];
  return [
    renderAssessment(
      problem
        ? ["warning", ...problem]
        : ["success", "Recognised by name", "Test it at the kiosk. Photos make it more accurate."],
    ),
    renderClassLink(classes, report.label),
    renderSection(
      "These now need photos too",
      otherReports.map(({ label }) => renderClassLink(classes, label)),
    ),
  ];
}

/**
 * Return the row of a flagged sample, with buttons that delete it or its conflicting copy.
 * @param {Api.Flag} flag
 * @param {Api.Flag[]} flags The list from which a deletion removes `flag`.
 */
function renderFlaggedSample(flag, flags) {
  const otherLabel = renderName(`“${flag.other_label}”`);
  const duplicateDescription = flag.is_conflict ? ["Is also a photo of ", otherLabel] : "Repeats another photo";
  const description = flag.kind === "LOOKS_LIKE" ? ["Looks like ", otherLabel] : duplicateDescription;
  /** @param {string} text @param {number} sampleId */
  const renderDeleteButton = (text, sampleId) =>
    renderButton("text-button", text, async () => {
      await applyChange("DeleteSamples", { sample_ids: [sampleId] });
      flags.splice(flags.indexOf(flag), 1);
      row.remove();
    });
  const row = createElement(
    "div.list-item",
    null,
    renderThumbnail(flag.sample_id),
    createElement("span.list-item-text", null, createElement("span", null, description)),
    flag.is_conflict && renderDeleteButton("Move here", flag.other_sample_id),
    renderDeleteButton("Delete", flag.sample_id),
  );
  return row;
}
