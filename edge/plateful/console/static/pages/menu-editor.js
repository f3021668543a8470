/** @file The editor of one menu. It saves only if the menu is still what the edit started from. */

import { ConsoleError, callApi } from "../api.js";
import { fetchAllClasses, isFoodClass, renderClassSummary, renderSearchableList } from "../class-list.js";
import { createElement } from "../dom.js";
import { FormDraft } from "../form-drafts.js";
import { formatPageUrl, navigateAfter, refreshPage } from "../navigation.js";
import { formatLabels, isSameName, normalizeName } from "../text.js";
import {
  applyChange,
  applyCheckedChange,
  createActionHandler,
  renderBackLink,
  renderButton,
  renderField,
  renderName,
  renderPageHeader,
} from "../ui.js";

/**
 * @typedef {object} MenuDraft
 * @property {string} name
 * @property {string[]} classIds The selection.
 * @property {string[]} baseIds The classes that the menu had when the edit started.
 */

/** Return the menu `name` as it is now, or undefined. @param {string} name */
const fetchMenu = async (name) => (await callApi("ListMenus")).find((menu) => isSameName(menu.name, name));

/**
 * Return the `ids` that are not in `excludedIds`.
 * @param {string[]} ids
 * @param {string[]} excludedIds
 */
function subtractIds(ids, excludedIds) {
  const excluded = new Set(excludedIds);
  return ids.filter((id) => !excluded.has(id));
}

/**
 * Return whether two lists have the same ids, in any order.
 * @param {string[]} first
 * @param {string[]} second
 */
const hasSameIds = (first, second) => first.length === second.length && !subtractIds(first, second).length;

/**
 * Return whether saving `draft` would overwrite another change.
 * @param {MenuDraft} draft
 * @param {string[]} currentIds
 */
const hasConflict = ({ classIds, baseIds }, currentIds) =>
  !hasSameIds(currentIds, baseIds) && !hasSameIds(currentIds, classIds);

/** Return the editor of the menu that the query parameter `name` names, or of a new menu. @type {PageRenderer} */
export async function renderMenuEditorPage(query) {
  const requestedName = query.get("name") ?? "";
  const [classes, existingMenu] = await Promise.all([fetchAllClasses(), fetchMenu(requestedName)]);
  const labelById = new Map(classes.map(({ id, label }) => [id, label]));
  const currentIds = existingMenu?.class_ids ?? [];
  /** @type {FormDraft<MenuDraft>} */
  const storedDraft = new FormDraft(`menu ${normalizeName(requestedName)}`);
  const draft = storedDraft.read() ?? { name: requestedName, classIds: currentIds, baseIds: currentIds };
  draft.classIds = draft.classIds.filter((id) => labelById.has(id));
  draft.baseIds = hasConflict(draft, currentIds) ? draft.baseIds.filter((id) => labelById.has(id)) : currentIds;
  const nameInput = createElement("input", {
    name: "name",
    value: draft.name,
    required: true,
    placeholder: "lunch",
    dir: "auto",
  });
  const selectionStatus = createElement("span.muted");

  function storeInput() {
    draft.name = existingMenu?.name ?? nameInput.value;
    const isModified = !hasSameIds(draft.classIds, draft.baseIds) || !isSameName(draft.name, requestedName);
    storedDraft.write(isModified ? draft : null);
    selectionStatus.textContent = `${draft.classIds.length} chosen${isModified ? ", unsaved" : ""}`;
  }

  /** Show the selection `classIds` as an edit of the current menu. @param {string[]} classIds */
  function replaceSelection(classIds) {
    storedDraft.write({ ...draft, classIds, baseIds: currentIds });
    refreshPage();
  }

  /** Return the row of one class, with a checkbox that adds it to the menu. @param {Api.Class} classInfo */
  function renderClassRow(classInfo) {
    const { id } = classInfo;
    const checkbox = createElement("input", { type: "checkbox", name: id, checked: draft.classIds.includes(id) });
    checkbox.onchange = () => {
      draft.classIds = [...subtractIds(draft.classIds, [id]), ...(checkbox.checked ? [id] : [])];
      storeInput();
    };
    return createElement("label.list-item", null, renderClassSummary(classInfo), checkbox);
  }

  /** Return a notice with the other change, and buttons that resolve the conflict. */
  function renderConflict() {
    const [addedIds, removedIds] = [subtractIds(currentIds, draft.baseIds), subtractIds(draft.baseIds, currentIds)];
    const clauses = Object.entries({ added: addedIds, removed: removedIds })
      .filter(([, ids]) => ids.length)
      .map(([verb, ids]) => `${verb} ${formatLabels(ids.map((id) => labelById.get(id) ?? id))}`);
    const combineChanges = () =>
      replaceSelection([...subtractIds(draft.classIds, [...removedIds, ...addedIds]), ...addedIds]);
    return createElement(
      "div.notice.warning.stack",
      null,
      `While you edited this menu, someone ${existingMenu ? clauses.join(" and ") : "deleted it"}.`,
      createElement(
        "div.row",
        null,
        existingMenu && renderButton("", "Keep both", combineChanges),
        renderButton("", "Use theirs", () => replaceSelection(currentIds)),
        renderButton("", "Keep mine", () => replaceSelection(draft.classIds)),
      ),
    );
  }

  /** Throw if a change to the menu of `submittedDraft` would overwrite another. @param {MenuDraft} submittedDraft */
  async function checkForConflict(submittedDraft) {
    const menu = await fetchMenu(submittedDraft.name);
    if (menu && !isSameName(menu.name, requestedName))
      throw new ConsoleError(
        "MENU_EXISTS",
        "a menu of that name already exists. Choose another name, or edit that menu",
      );
    if (hasConflict(submittedDraft, menu?.class_ids ?? []))
      throw new ConsoleError("EDIT_CONFLICT", "nothing was saved: the menu changed elsewhere. Your selection is kept");
  }

  /** Save the menu and return to the Menus page. A selection that was made during the request is kept. */
  async function saveMenu() {
    if (!draft.classIds.length) throw new ConsoleError("EMPTY_MENU", "choose at least one class");
    const submittedDraft = structuredClone(draft);
    const { name, classIds } = submittedDraft;
    const markAsSaved = () => {
      const latestDraft = storedDraft.read() ?? draft;
      storedDraft.write(hasSameIds(latestDraft.classIds, classIds) ? null : { ...latestDraft, baseIds: classIds });
    };
    const checkPrecondition = () => checkForConflict(submittedDraft);
    await navigateAfter(
      applyCheckedChange("SetMenu", { name, labels: classIds }, checkPrecondition).then(markAsSaved),
      "#menus",
    );
  }

  async function deleteMenu() {
    const checkPrecondition = () => checkForConflict({ name: draft.name, classIds: [], baseIds: currentIds });
    const deletion = applyCheckedChange("DeleteMenu", { name: draft.name }, checkPrecondition);
    await navigateAfter(
      deletion.then(() => storedDraft.write(null)),
      "#menus",
    );
  }

  const savedIds = new Set(currentIds);
  const sortedClasses = classes
    .filter(isFoodClass)
    .sort((first, second) => Number(savedIds.has(second.id)) - Number(savedIds.has(first.id)));
  const { searchInput, resultList } = renderSearchableList(sortedClasses, renderClassRow);
  searchInput.onkeydown = (event) => event.key !== "Enter"; // Enter would submit the form and save the menu.
  nameInput.oninput = storeInput;

  function clearSelection() {
    for (const checkbox of resultList.querySelectorAll("input")) checkbox.checked = false;
    draft.classIds = [];
    storeInput();
  }

  storeInput();
  const makeDefault = () => navigateAfter(applyChange("SetDefaultMenu", { name: draft.name }));
  const actionBar = createElement(
    "div.row.justify-between.action-bar.card",
    null,
    hasConflict(draft, currentIds) && renderConflict(),
    selectionStatus,
    createElement(
      "div.row",
      null,
      renderButton("text-button", "Clear", clearSelection),
      createElement("button.primary", null, "Save menu"),
    ),
  );
  return [
    renderBackLink("#menus", "Menus"),
    renderPageHeader(
      existingMenu ? renderName(existingMenu.name) : "New menu",
      existingMenu &&
        createElement(
          "div.row",
          null,
          createElement("a.button", { href: formatPageUrl("menu-import", { name: existingMenu.name }) }, "Import"),
          !existingMenu.is_default && renderButton("", "Make default", makeDefault),
          renderButton("text-danger", "Delete menu", deleteMenu),
        ),
    ),
    createElement(
      "form.stack.card-list",
      { onsubmit: createActionHandler(saveMenu) },
      !existingMenu && renderField("Name of the menu", nameInput),
      searchInput,
      resultList,
      actionBar,
    ),
  ];
}
