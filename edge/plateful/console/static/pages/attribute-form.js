/**
 * @file The form that edits a class's attributes.
 * It sends only the modified fields, and only if the device still has the values that the edit started from.
 */

import { ConsoleError } from "../api.js";
import { fetchAllClasses } from "../class-list.js";
import { createElement, createIcon } from "../dom.js";
import { FormDraft } from "../form-drafts.js";
import { navigateAfter, refreshPage } from "../navigation.js";
import { CUSTOM_PREFIX, FIELD_TITLES, formatFieldTitle, normalizeName } from "../text.js";
import { applyCheckedChange, createActionHandler, renderButton, renderField, showToast } from "../ui.js";

/**
 * @typedef {Record<string, string>} FieldValues The text of each field, such as "price" or "custom.shelf".
 * @typedef {object} AttributeDraft
 * @property {Array<[string, string]>} entries The field and the text of each input. A field may be repeated.
 * @property {FieldValues} baseValues The values that the input is an edit of.
 * @property {string[]} [savedFields] Fields that were just saved. The device's form of the value becomes their base.
 */

/** Return the class `classId` as it is now. @param {string} classId */
export async function fetchClass(classId) {
  const classInfo = (await fetchAllClasses()).find(({ id }) => id === classId);
  if (!classInfo) throw new ConsoleError("CLASS_NOT_FOUND", "the class was merged or forgotten elsewhere");
  return classInfo;
}

/**
 * Return a class's attributes as the form shows them.
 * @param {Api.Class} classInfo
 * @returns {FieldValues}
 */
export function getFieldValues({ attributes }) {
  const { price, pinned_price, currency, sku, kcal, allergens, barcodes, description, custom } = attributes ?? {};
  const entries = [
    ...Object.entries({ price, pinned_price, currency, sku, kcal, description, barcodes: barcodes?.join(", ") }),
    ["allergens", attributes?.no_allergens ? "none" : allergens?.join(", ")],
    ...Object.entries(custom ?? {})
      .sort()
      .map(([name, value]) => [CUSTOM_PREFIX + name, value]),
  ];
  // A text input strips line breaks from its value, which must not count as a modification.
  return Object.fromEntries(entries.map(([field, value]) => [field, `${value ?? ""}`.replace(/[\r\n]+/g, " ")]));
}

/**
 * Return the values that differ from their base; "" for a removed field.
 * @param {AttributeDraft} draft
 * @returns {FieldValues}
 */
function getModifiedValues({ entries, baseValues }) {
  const values = new Map([...Object.keys(baseValues).map((field) => /** @type {const} */ ([field, ""])), ...entries]);
  return Object.fromEntries([...values].filter(([field, value]) => value !== (baseValues[field] ?? "")));
}

/**
 * Return the fields that both `draft` and another change have set, to different values.
 * @param {AttributeDraft} draft
 * @param {FieldValues} currentValues
 */
const findConflicts = (draft, currentValues) =>
  Object.entries(getModifiedValues(draft))
    .filter(([field, value]) => ![value, draft.baseValues[field] ?? ""].includes(currentValues[field] ?? ""))
    .map(([field]) => field);

/**
 * Return `draft` with each field that it has not modified set to its current value.
 * @param {AttributeDraft} draft
 * @param {FieldValues} currentValues
 * @returns {AttributeDraft}
 */
function rebaseDraft(draft, currentValues) {
  const modifiedValues = getModifiedValues(draft);
  const baseValues = { ...currentValues };
  for (const field of findConflicts(draft, currentValues))
    if (!draft.savedFields?.includes(field)) baseValues[field] = draft.baseValues[field] ?? "";
  const draftFields = draft.entries.map(([field]) => field);
  // A new row with no value yet, or one that repeats a name, is input too.
  const isInput = (/** @type {string} */ field) =>
    field in modifiedValues ||
    !(field in draft.baseValues || field in currentValues) ||
    draftFields.indexOf(field) !== draftFields.lastIndexOf(field);
  /** @type {AttributeDraft["entries"]} */
  const entries = draft.entries
    .filter(([field]) => isInput(field) || field in currentValues)
    .map(([field, value]) => [field, isInput(field) ? value : currentValues[field]]);
  entries.push(...Object.entries(currentValues).filter(([field]) => !isInput(field) && !draftFields.includes(field)));
  return { entries, baseValues };
}

/** Throw if a new custom attribute has the name of another attribute. @param {AttributeDraft} draft */
function checkUniqueNames({ entries, baseValues }) {
  const fields = entries.map(([field]) => field);
  const keys = fields.map((field) => normalizeName(formatFieldTitle(field)));
  const duplicate = fields.find(
    (field, index) =>
      fields.indexOf(field) !== index ||
      (!(field in baseValues) && keys.filter((key) => key === keys[index]).length > 1),
  );
  if (duplicate) throw new ConsoleError("DUPLICATE_NAME", `two attributes are named “${formatFieldTitle(duplicate)}”`);
}

/** Return the form of a class. Its unsaved input is restored. @param {Api.Class} classInfo */
export function renderAttributeForm(classInfo) {
  /** @type {FormDraft<AttributeDraft>} */
  const storedDraft = new FormDraft(`attributes ${classInfo.id}`);
  const currentValues = getFieldValues(classInfo);
  const draft = rebaseDraft(storedDraft.read() ?? { entries: [], baseValues: {} }, currentValues);
  /** Functions that return each input's entry, by its container. @type {Map<Element, () => [string, string]>} */
  const entryReaders = new Map();

  function storeInput() {
    draft.entries = [...entryReaders.values()].map((readEntry) => readEntry());
    storedDraft.write(draft);
    discardButton.hidden = !Object.keys(getModifiedValues(draft)).length;
  }

  /** Store `nextDraft`, and show it. @param {AttributeDraft | null} nextDraft */
  function replaceDraft(nextDraft) {
    storedDraft.write(nextDraft);
    refreshPage();
  }

  /** @param {string} field @param {ElementProperties<HTMLInputElement>} [properties] */
  function renderBuiltinField(field, properties, title = FIELD_TITLES[field]) {
    const value = draft.entries.find(([name]) => name === field)?.[1];
    const input = createElement("input", { name: field, value, autocomplete: "off", ...properties });
    entryReaders.set(input, () => [field, input.value]);
    return renderField(title, input);
  }

  /**
   * Return the name input, the value input and the remove button of one custom attribute.
   * @param {[string, string]} entry
   */
  function renderCustomRow([field, value]) {
    const nameInput = createElement("input", {
      value: formatFieldTitle(field),
      placeholder: "Name",
      required: true,
      pattern: ".*\\S.*",
      "aria-label": "Attribute's name",
    });
    const valueInput = createElement("input", { value, placeholder: "Value", "aria-label": "Attribute's value" });
    const removeRow = () => {
      entryReaders.delete(row);
      row.remove();
      storeInput();
    };
    const removeButton = renderButton("text-button", createIcon("close"), removeRow, {
      "aria-label": "Remove this attribute",
    });
    const row = createElement("div.attribute-row", null, nameInput, valueInput, removeButton);
    entryReaders.set(row, () => [CUSTOM_PREFIX + nameInput.value.trim(), valueInput.value]);
    return row;
  }

  /** Return a notice with both values of `field`, and buttons that select one. @param {string} field */
  function renderConflict(field) {
    const currentValue = currentValues[field] ?? "";
    /** @param {AttributeDraft["entries"]} entries */
    const resolveConflict = (entries) =>
      replaceDraft({ entries, baseValues: { ...draft.baseValues, [field]: currentValue } });
    const useTheirs = () =>
      resolveConflict([...draft.entries.filter(([name]) => name !== field), [field, currentValue]]);
    return createElement(
      "div.notice.warning.stack",
      null,
      `${formatFieldTitle(field)} was ${currentValue ? `set to “${currentValue}”` : "cleared"} elsewhere while you edited it.`,
      createElement(
        "div.row",
        null,
        renderButton("", "Use theirs", useTheirs),
        renderButton("", "Keep mine", () => resolveConflict(draft.entries)),
      ),
    );
  }

  async function saveAttributes() {
    storeInput();
    checkUniqueNames(draft);
    const submittedDraft = structuredClone(draft);
    const modifiedValues = getModifiedValues(submittedDraft);
    const savedFields = Object.keys(modifiedValues);
    if (!savedFields.length) return showToast("success", "Nothing was changed.");

    async function checkForConflicts() {
      const titles = findConflicts(submittedDraft, getFieldValues(await fetchClass(classInfo.id))).map(
        formatFieldTitle,
      );
      if (titles.length)
        throw new ConsoleError(
          "EDIT_CONFLICT",
          `nothing was saved: ${titles.join(", ")} changed elsewhere. Your input is kept`,
        );
    }

    // Input that was typed during the request stays a modification.
    function markAsSaved() {
      const { entries, baseValues } = storedDraft.read() ?? submittedDraft;
      storedDraft.write({ entries, baseValues: { ...baseValues, ...modifiedValues }, savedFields });
      Object.assign(draft, storedDraft.read());
    }

    const fields = Object.fromEntries(savedFields.map((field) => [field, modifiedValues[field].trim()]));
    await navigateAfter(
      applyCheckedChange("UpdateAttributes", { label: classInfo.id, fields }, checkForConflicts).then(markAsSaved),
    );
  }

  const discardButton = renderButton("text-button", "Discard changes", () => replaceDraft(null));
  const customRows = createElement("div.stack");
  const addCustomRow = () =>
    customRows
      .appendChild(renderCustomRow([CUSTOM_PREFIX, ""]))
      .querySelector("input")
      ?.focus();
  const form = createElement(
    "form.card.stack",
    { onsubmit: createActionHandler(saveAttributes), oninput: storeInput },
    createElement("div.row.justify-between.form-header", null, createElement("h2", null, "Attributes"), discardButton),
    createElement(
      "div.row.grow-children.equal-width",
      null,
      renderBuiltinField("price", { inputMode: "decimal" }),
      renderBuiltinField("pinned_price", { inputMode: "decimal" }),
      renderBuiltinField("currency"),
    ),
    createElement(
      "div.row.grow-children.equal-width",
      null,
      renderBuiltinField("sku"),
      renderBuiltinField("kcal", { inputMode: "decimal" }),
    ),
    renderBuiltinField("allergens", { placeholder: "Not stated" }, "Allergens, with commas between, or “none”"),
    renderBuiltinField("barcodes", {}, "Barcodes, with commas between"),
    renderBuiltinField("description", { dir: "auto" }),
    customRows,
    createElement(
      "div.row.justify-between.action-bar",
      null,
      findConflicts(draft, currentValues).map(renderConflict),
      renderButton("text-button", "Add an attribute", addCustomRow),
      createElement("button.primary", null, "Save"),
    ),
  );
  customRows.append(...draft.entries.filter(([field]) => field.startsWith(CUSTOM_PREFIX)).map(renderCustomRow));
  storeInput();
  return form;
}
