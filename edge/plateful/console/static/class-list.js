/** @file Lists of classes: their rows, their search, and the class picker. A `classInfo` is a Class message. */

import { callApi } from "./api.js";
import { createElement } from "./dom.js";
import { formatAttributes, formatCount, isSameName, joinDetails, normalizeName } from "./text.js";
import { renderThumbnail } from "./thumbnails.js";
import { openDialog, renderButton, renderEmptyState, renderHint, renderName, renderRowText } from "./ui.js";

/** The label that technician.proto reserves for what is never an item: a tray, cutlery, an empty shelf. */
export const BACKGROUND_LABEL = "background";

/** Return whether a class is any other than the background class. @param {{label: string}} classInfo */
export const isFoodClass = ({ label }) => !isSameName(label, BACKGROUND_LABEL);

/**
 * Return the class whose label is exactly `label`, or undefined.
 * @param {Api.Class[]} classes
 * @param {string} label
 */
export const findClass = (classes, label) => classes.find((classInfo) => classInfo.label === label);

/**
 * Return the class whose label equals `label` after normalization, or undefined.
 * @param {Api.Class[]} classes
 * @param {string} label
 */
export const findEquivalentClass = (classes, label) => classes.find((classInfo) => isSameName(classInfo.label, label));

/** Return whether a class has neither samples nor a sufficient name. @param {Api.Class} classInfo */
export const needsPhotos = ({ samples, name_status: status }) => !samples && status !== "NAME_STATUS_SUFFICIENT";

/** Return every class, including those that have no samples. */
export const fetchAllClasses = () => callApi("ListClasses", { include_empty: true });

/** Return `text` normalized like a label, and without diacritics. @param {string} text */
const normalizeSearchText = (text) => normalizeName(text).normalize("NFD").replace(/\p{M}/gu, "");

/** Return the empty state of a page that needs at least one class. */
export const renderNoClassesState = () =>
  renderEmptyState("Nothing is taught yet", createElement("a.button.primary", { href: "#teach" }, "Teach a dish"));

/**
 * Return whether a class is recognised by name or needs photos, or "" if neither applies.
 * @param {Api.Class} classInfo
 */
function describeNameStatus({ attributes, name_status: status, samples }) {
  if (status === "NAME_STATUS_SUFFICIENT") return "recognised by name";
  if (samples) return "";
  return attributes?.by_name ? "the name is not enough: teach photos" : "needs photos";
}

/**
 * Return the content of a class's row: its thumbnail, label, sample count and attributes.
 * @param {Api.Class} classInfo
 */
export function renderClassSummary(classInfo) {
  const details = joinDetails(
    formatCount(classInfo.samples, "photo"),
    describeNameStatus(classInfo),
    isFoodClass(classInfo) ? formatAttributes(classInfo.attributes) : "trays, and what is not food",
  );
  return [
    renderThumbnail(classInfo.first_sample_id),
    renderRowText(createElement("b", null, renderName(classInfo.label)), details),
  ];
}

/**
 * Return a search input and the list that it filters, which has one `renderRow(classInfo)` per class.
 * A class matches if its label and attributes contain every search term.
 * @param {Api.Class[]} classes
 * @param {(classInfo: Api.Class) => Content} renderRow
 * @param {ElementProperties<HTMLInputElement>} [inputProperties]
 */
export function renderSearchableList(classes, renderRow, inputProperties) {
  const entries = classes.map((classInfo) => {
    const { sku = "", allergens = [], custom = {} } = classInfo.attributes ?? {};
    const searchText = normalizeSearchText([classInfo.label, sku, ...allergens, ...Object.values(custom)].join(" "));
    return { searchText, row: createElement("li", null, renderRow(classInfo)) };
  });
  const noResultsMessage = createElement("p.muted.no-results", { hidden: true }, "No class matches.");
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Search by name, SKU or allergen",
    "aria-label": "Search",
    ...inputProperties,
  });
  searchInput.addEventListener("input", () => {
    const terms = normalizeSearchText(searchInput.value).split(" ");
    for (const { searchText, row } of entries) row.hidden = !terms.every((term) => searchText.includes(term));
    noResultsMessage.hidden = entries.some(({ row }) => !row.hidden);
  });
  if (searchInput.value) searchInput.dispatchEvent(new Event("input"));
  const list = createElement(
    "ul.list",
    null,
    entries.map(({ row }) => row),
  );
  return { searchInput, resultList: createElement("div.search-results", null, list, noResultsMessage) };
}

/**
 * Open a dialog that lists every class but `excludedLabel`, and calls `onSelect(label, isNewClass)`.
 * With `allowNewClass`, the search text can also be selected as the label of a new class.
 * @param {object} options
 * @param {string} options.title
 * @param {string} [options.description]
 * @param {string} [options.excludedLabel]
 * @param {boolean} [options.allowNewClass]
 * @param {(label: string, isNewClass: boolean) => unknown} options.onSelect
 */
export async function openClassPicker({ title, description, excludedLabel, allowNewClass, onSelect }) {
  const classes = await fetchAllClasses();

  let isSelecting = false;

  /**
   * Select one class. A tap on another row while `onSelect` runs is ignored.
   * @param {string} label
   * @param {boolean} isNewClass
   */
  async function selectLabel(label, isNewClass) {
    if (isSelecting) return;
    isSelecting = true;
    try {
      await onSelect(label, isNewClass);
    } finally {
      isSelecting = false;
    }
    dialog.close();
  }

  /** @param {Api.Class} classInfo */
  const renderRow = (classInfo) =>
    renderButton("list-item", renderClassSummary(classInfo), () => selectLabel(classInfo.label, false));
  const selectableClasses = classes.filter(({ label }) => label !== excludedLabel);
  const { searchInput, resultList } = renderSearchableList(
    selectableClasses,
    renderRow,
    allowNewClass ? { placeholder: "Search, or name a new class" } : {},
  );
  const newClassButton = renderButton("", "", () => selectLabel(searchInput.value, true), { hidden: true });
  searchInput.addEventListener("input", () => {
    const label = searchInput.value;
    newClassButton.textContent = `New class “${label.trim()}”`;
    newClassButton.hidden = !allowNewClass || !normalizeName(label) || Boolean(findEquivalentClass(classes, label));
  });
  searchInput.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    (resultList.querySelector("li:not([hidden])")?.querySelector("button") ?? newClassButton).focus();
  });
  const dialog = openDialog({
    title,
    body: [description && renderHint(description), searchInput, newClassButton, resultList],
  });
}
