/** @file The Rename, Merge and Forget dialogs of a class. */

import { ConsoleError, callApi } from "../api.js";
import { fetchAllClasses, findClass, openClassPicker } from "../class-list.js";
import { createElement } from "../dom.js";
import { formatClassUrl, navigateAfter } from "../navigation.js";
import { formatCount, formatEdit, formatFieldTitle, formatLabels, isAttributeField } from "../text.js";
import {
  applyChange,
  applyCheckedChange,
  openDialog,
  renderBulletList,
  renderButton,
  renderField,
  renderHint,
} from "../ui.js";
import { fetchClass, getFieldValues } from "./attribute-form.js";

/** The attributes of which a merge keeps the union. */
const UNION_FIELDS = ["allergens", "barcodes"];

/** Return the row of Rename, Merge and Forget buttons of a class. @param {Api.Class} classInfo */
export function renderClassActions({ id, label }) {
  const openMergePicker = () =>
    openClassPicker({
      title: "Merge into",
      description: `Select the class that gets the photos of “${label}”.`,
      excludedLabel: label,
      onSelect: (targetLabel) => openMergeDialog(id, targetLabel),
    });
  return createElement(
    "div.row",
    null,
    renderButton("", "Rename", () => openRenameDialog(id, label)),
    renderButton("", "Merge", openMergePicker),
    renderButton("text-danger", "Forget", () => openForgetDialog(id)),
  );
}

/**
 * Open the dialog that renames the class `classId`, whose label is `label`.
 * @param {string} classId
 * @param {string} label
 */
function openRenameDialog(classId, label) {
  const labelInput = createElement("input", { value: label, required: true, dir: "auto" });
  let expectedLabel = label;

  async function checkLabel() {
    const actualLabel = (await fetchClass(classId)).label;
    if (actualLabel === expectedLabel) return;
    expectedLabel = actualLabel;
    throw new ConsoleError(
      "EDIT_CONFLICT",
      `it was renamed to “${actualLabel}” elsewhere. Press Rename to replace that name`,
    );
  }

  openDialog({
    title: "Rename",
    body: renderField("New name", labelInput),
    submitText: "Rename",
    onSubmit: () =>
      labelInput.value !== expectedLabel &&
      navigateAfter(applyCheckedChange("RenameClass", { label: classId, new_label: labelInput.value }, checkLabel)),
  });
  labelInput.select();
}

/**
 * Return what merging the class `classId` into `targetLabel` would drop and change.
 * @param {string} classId
 * @param {string} targetLabel
 */
async function previewMerge(classId, targetLabel) {
  const [classes, change] = await Promise.all([
    fetchAllClasses(),
    callApi("MergeClass", { label: classId, target_label: targetLabel, force: true, dry_run: true }),
  ]);
  const [source, target] = [classes.find(({ id }) => id === classId), findClass(classes, targetLabel)];
  if (!source || !target) throw new ConsoleError("CLASS_NOT_FOUND", "one of the classes was removed elsewhere");
  const targetValues = getFieldValues(target);
  const droppedValues = Object.entries(getFieldValues(source))
    .filter(([field, value]) => value && targetValues[field] && value !== targetValues[field])
    .filter(([field]) => !UNION_FIELDS.includes(field))
    .map(([field, value]) => `${formatFieldTitle(field)}: ${value} (${targetValues[field]} is kept)`);
  const targetEdits = change.edits.filter((edit) => edit.class_id === target.id && isAttributeField(edit.field));
  return { source, target, droppedValues, gainedValues: targetEdits.map(formatEdit) };
}

/**
 * Open the confirmation dialog of a merge.
 * @param {string} classId
 * @param {string} targetLabel
 */
async function openMergeDialog(classId, targetLabel) {
  const { source, target, droppedValues, gainedValues } = await previewMerge(classId, targetLabel);

  async function checkPreview() {
    const actual = await previewMerge(classId, targetLabel);
    if (JSON.stringify([actual.droppedValues, actual.gainedValues]) === JSON.stringify([droppedValues, gainedValues]))
      return;
    throw new ConsoleError("EDIT_CONFLICT", "the attributes were changed elsewhere. Cancel, and start the merge again");
  }

  const request = { label: classId, target_label: target.id, force: true };
  openDialog({
    title: `Merge “${source.label}” into “${target.label}”?`,
    body: [
      createElement("h3", null, "Dropped"),
      renderBulletList([`The name “${source.label}”`, ...droppedValues]),
      createElement("h3", null, `“${target.label}” gets`),
      renderBulletList([`${formatCount(source.samples, "photo")}, and any menu entries`, ...gainedValues]),
    ],
    submitText: "Merge",
    submitVariant: "danger",
    onSubmit: () => navigateAfter(applyCheckedChange("MergeClass", request, checkPreview), formatClassUrl(target.id)),
  });
}

/** Open the confirmation dialog that lists what forgetting the class `classId` removes. @param {string} classId */
async function openForgetDialog(classId) {
  const [classInfo, menus] = await Promise.all([fetchClass(classId), callApi("ListMenus")]);
  const menuNames = menus.filter((menu) => menu.class_ids.includes(classId)).map(({ name }) => name);
  openDialog({
    title: `Forget “${classInfo.label}”?`,
    body: [
      renderHint("The device will no longer recognise it. The history can bring it back. This removes:"),
      renderBulletList([
        formatCount(classInfo.samples, "photo"),
        ...Object.entries(getFieldValues(classInfo)).map(
          ([field, value]) => value && `${formatFieldTitle(field)}: ${value}`,
        ),
        menuNames.length && `Its entry on ${formatLabels(menuNames)}`,
      ]),
    ],
    submitText: "Forget",
    submitVariant: "danger",
    onSubmit: () => navigateAfter(applyChange("ForgetClass", { label: classId }), "#classes"),
  });
}
