/** @file The page that sets a menu from a spreadsheet or from typed names, after a preview. */

import { ConsoleError, callApi, hasReason } from "../api.js";
import { createElement, setChildren } from "../dom.js";
import { FormDraft } from "../form-drafts.js";
import { encodeBase64 } from "../images.js";
import { navigateAfter } from "../navigation.js";
import {
  CUSTOM_PREFIX,
  FIELD_TITLES,
  formatCount,
  formatEdit,
  formatLabels,
  joinDetails,
  normalizeName,
} from "../text.js";
import {
  applyCheckedChange,
  createActionHandler,
  renderBackLink,
  renderBulletList,
  renderButton,
  renderDaemonMessage,
  renderError,
  renderField,
  renderHint,
  renderName,
  renderNotice,
  renderPageHeader,
  renderRowText,
} from "../ui.js";

/** @typedef {Required<Omit<Api.PreviewMenuImportBody, "data">> & {data?: string, fileName?: string}} ImportDraft */

/** `limits.MAX_TABLE_BYTES`. A larger file is not uploaded. */
const MAX_FILE_BYTES = 32 * 2 ** 20;
/** How many entries each list of the preview shows until it is expanded. */
const MAX_LISTED_ENTRIES = 30;
/** What a column can be assigned to: `COLUMN_FIELDS` in formats/attribute_columns.py. */
const COLUMN_TITLES = {
  label: "Name",
  ...FIELD_TITLES,
  allergen: "One allergen",
  custom: "Custom",
  ignore: "Ignore",
};

/** Return the page for the menu that the query parameter `name` names. @type {PageRenderer} */
export async function renderMenuImportPage(query) {
  const name = query.get("name") ?? "today";
  /** @type {FormDraft<ImportDraft>} */
  const storedDraft = new FormDraft(`menu import ${normalizeName(name)}`);
  const draft = storedDraft.read() ?? { name, by_name: true, text: "", columns: [], encoding: "", sheet: "" };
  let sequenceNumber = 0; // Of edits and previews; the response to an older one is discarded.

  const resultSection = createElement("section.stack", { "aria-label": "Preview", tabIndex: -1 });
  const columnCard = createElement("div.stack");

  /** Change the draft, which makes the preview out of date. @param {Partial<ImportDraft>} fields */
  function updateDraft(fields) {
    storedDraft.write(Object.assign(draft, fields));
    sequenceNumber += 1;
    setChildren(resultSection).removeAttribute("aria-busy");
    updateSourceControls();
  }

  function updateSourceControls() {
    const hasFile = draft.data !== undefined;
    namesField.hidden = hasFile;
    removeFileButton.hidden = fileOptions.hidden = !hasFile;
    removeFileButton.textContent = `Remove “${draft.fileName}”`;
  }

  /** @param {"name" | "encoding" | "sheet"} field @param {ElementProperties<HTMLInputElement>} properties */
  function renderTextInput(field, properties) {
    const input = createElement("input", { name: field, value: draft[field], autocapitalize: "off", ...properties });
    input.oninput = () => updateDraft({ [field]: input.value });
    return input;
  }

  /**
   * Return the preview of the draft. A model that has no names is not an error.
   * @returns {Promise<Api.MenuImportPreview>}
   */
  async function fetchPreview() {
    const { fileName: _, ...request } = draft;
    try {
      return await callApi("PreviewMenuImport", request);
    } catch (error) {
      if (!hasReason(error, "WRONG_MODEL") || !request.by_name) throw error;
      draft.by_name = byNameCheckbox.checked = false;
      byNameHint.textContent = "This device's model cannot recognise a dish by name.";
      return fetchPreview();
    }
  }

  /** Return the columns of a spreadsheet that has no preview. */
  async function fetchColumns() {
    const { data, encoding, sheet } = draft;
    const headings = data ? await callApi("ListSheetHeadings", { data, encoding, sheet }).catch(() => []) : [];
    return headings.map((heading) => ({ heading, field: "", note: "" }));
  }

  /** Show the columns, and the preview or the error. */
  async function updatePreview() {
    const requestNumber = ++sequenceNumber;
    const notice =
      draft.by_name && "Recognising a name for the first time may download its model, which takes minutes.";
    setChildren(resultSection, renderHint("Checking… ", notice)).setAttribute("aria-busy", "true");
    const [content, columns] = await fetchPreview().then(
      (preview) => /** @type {const} */ ([renderPreview(preview, applyPreview), preview.columns]),
      async (error) => /** @type {const} */ ([renderError(error), await fetchColumns()]),
    );
    if (requestNumber !== sequenceNumber) return;
    const hasColumns = columns.length > (draft.data ? 0 : 1);
    setChildren(columnCard, hasColumns && [createElement("h2", null, "Columns"), columns.map(renderColumnRow)]);
    setChildren(resultSection, content).removeAttribute("aria-busy");
  }

  async function showPreview() {
    await updatePreview();
    resultSection.focus({ preventScroll: true });
    resultSection.scrollIntoView({ block: "nearest" });
  }

  /** Return a column's heading, with a selector of its field. @param {Api.ColumnMapping} column */
  function renderColumnRow({ heading, field, note }) {
    const assignedField = draft.columns.find((column) => column[1] === heading)?.[0];
    const selectedField = assignedField ?? (field.startsWith(CUSTOM_PREFIX) ? "custom" : field);
    const options = Object.entries({ "": "Automatic", ...COLUMN_TITLES }).map(
      ([value, title]) => new Option(title, value, false, value === selectedField),
    );
    const select = createElement("select", { "aria-label": `Column ${heading}` }, options);
    select.onchange = () => {
      const columns = draft.columns.filter((column) => column[1] !== heading);
      if (select.value) columns.push([select.value, heading]);
      updateDraft({ columns });
      updatePreview();
    };
    return createElement("div.column-row", null, renderRowText(renderName(heading), note), select);
  }

  /**
   * Apply `preview`, unless the device has changed so that its effect would differ.
   * @param {Api.MenuImportPreview} preview
   */
  async function applyPreview(preview) {
    const submittedNumber = sequenceNumber;
    /** @param {Api.MenuImportPreview} value */
    const serializeEffect = ({ reports: _, ...effect }) => JSON.stringify(effect);

    async function checkPreview() {
      if (serializeEffect(await fetchPreview()) === serializeEffect(preview)) return;
      await showPreview();
      throw new ConsoleError(
        "EDIT_CONFLICT",
        "nothing was saved: the menu or its classes changed. Check the new preview",
      );
    }

    const change = applyCheckedChange("ImportMenu", { request: preview.request }, checkPreview);
    await navigateAfter(
      change.then(() => sequenceNumber === submittedNumber && storedDraft.write(null)),
      "#menus",
    );
  }

  async function loadFile() {
    const [file] = fileInput.files ?? [];
    fileInput.value = "";
    if (!file) return;
    if (file.size > MAX_FILE_BYTES)
      throw new ConsoleError("BAD_TABLE", `“${file.name}” exceeds ${MAX_FILE_BYTES / 2 ** 20} MiB`);
    updateDraft({ data: await encodeBase64(file), fileName: file.name, columns: [] });
    await showPreview();
  }

  function removeFile() {
    updateDraft({ data: undefined, fileName: undefined, columns: [], encoding: "", sheet: "" });
    for (const input of fileOptions.querySelectorAll("input")) input.value = "";
    setChildren(columnCard);
  }

  const namesInput = createElement("textarea", {
    value: draft.text,
    rows: 6,
    placeholder: "Tomato soup\nLasagne",
    dir: "auto",
  });
  namesInput.oninput = () => {
    updateDraft({ text: namesInput.value, columns: [] });
    setChildren(columnCard);
  };
  const namesField = renderField("Dishes, one on each line", namesInput);
  const fileInput = createElement("input", { type: "file", hidden: true, onchange: createActionHandler(loadFile) });
  const removeFileButton = renderButton("text-button.shrink", "", removeFile);
  const fileOptions = createElement(
    "details.import-options",
    null,
    createElement("summary.muted", null, "Encoding and sheet"),
    createElement(
      "div.row.grow-children.equal-width",
      null,
      renderField("Encoding", renderTextInput("encoding", { placeholder: "Automatic" })),
      renderField("Sheet", renderTextInput("sheet", { placeholder: "Automatic" })),
    ),
  );
  const byNameCheckbox = createElement("input", { type: "checkbox", checked: draft.by_name });
  byNameCheckbox.onchange = () => updateDraft({ by_name: byNameCheckbox.checked });
  const byNameHint = renderHint();
  const form = createElement(
    "form.card.stack",
    { onsubmit: createActionHandler(showPreview) },
    renderField("Name of the menu", renderTextInput("name", { required: true, dir: "auto" })),
    namesField,
    createElement(
      "div.row",
      null,
      renderButton("", "Choose a spreadsheet", () => fileInput.click()),
      removeFileButton,
      fileInput,
    ),
    fileOptions,
    columnCard,
    createElement("label.checkbox-field", null, byNameCheckbox, "Recognise dishes that have no photos by their name"),
    byNameHint,
    createElement("button", null, "Preview"),
  );
  updateSourceControls();
  return [
    renderBackLink("#menus", "Menus"),
    renderPageHeader("Set a menu"),
    createElement("div.columns", null, form, resultSection),
  ];
}

/**
 * Return a titled list, or nothing if it has no `entries`.
 * @param {string} title
 * @param {Content[]} entries
 */
function renderSection(title, entries) {
  const hiddenEntries = entries.slice(MAX_LISTED_ENTRIES);
  return (
    entries.length &&
    createElement(
      "div",
      null,
      createElement("h3", null, `${title} (${entries.length})`),
      renderBulletList(entries.slice(0, MAX_LISTED_ENTRIES)),
      hiddenEntries.length &&
        createElement(
          "details.import-options",
          null,
          createElement("summary.muted", null, `${hiddenEntries.length} more`),
          renderBulletList(hiddenEntries),
        ),
    )
  );
}

/**
 * Return the card of `preview`, with a button that calls `onApply`.
 * @param {Api.MenuImportPreview} preview
 * @param {(preview: Api.MenuImportPreview) => unknown} onApply
 */
function renderPreview(preview, onApply) {
  const newLabels = new Set(preview.new_labels);
  const untaughtLabels = preview.reports.filter((report) => report.needs_photos).map(({ label }) => label);
  return createElement(
    "div.card.stack",
    null,
    createElement("h2", null, `${formatCount(preview.row_count, "class", "classes")} on the menu`),
    preview.warnings.map((warning) => renderNotice("warning", renderDaemonMessage(warning))),
    untaughtLabels.length
      ? renderNotice("warning", `Never charged until they have photos: ${formatLabels(untaughtLabels)}.`)
      : renderNotice("success", "No class needs photos."),
    renderSection(
      "Added to the menu",
      preview.added_labels.map((label) => [renderName(label), newLabels.has(label) && " (new class)"]),
    ),
    renderSection("Removed from the menu", preview.removed_labels.map(renderName)),
    renderSection(
      "Changed attributes",
      preview.changes.map((change) => joinDetails(change.label, formatEdit(change))),
    ),
    renderSection(
      "Skipped rows",
      preview.skipped_rows.map((row) => joinDetails(`Row ${row.row_number}`, row.label, row.reason)),
    ),
    createElement(
      "div.row.grow-children.action-bar",
      null,
      renderButton("primary", "Save menu", () => onApply(preview)),
    ),
  );
}
