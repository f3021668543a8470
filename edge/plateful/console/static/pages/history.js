/** @file The History page: all changes, newest first, with Undo and Redo buttons. */

import { callApi } from "../api.js";
import { createElement } from "../dom.js";
import { navigateAfter } from "../navigation.js";
import { renderPagedList } from "../paged-list.js";
import { formatDateTime, formatEdit, isAttributeField, joinDetails } from "../text.js";
import {
  applyChange,
  renderButton,
  renderDaemonMessage,
  renderEmptyState,
  renderPageHeader,
  renderPageTabs,
  renderRowText,
} from "../ui.js";

/** How many edits of attributes a row lists. */
const MAX_LISTED_EDITS = 3;

/** Return the header of the History and Decisions pages. @param {string} currentUrl */
export const renderHistoryHeader = (currentUrl) =>
  renderPageHeader("History", renderPageTabs({ Changes: "#history", Decisions: "#decisions" }, currentUrl));

/** Return the History page. @type {PageRenderer} */
export async function renderHistoryPage() {
  const list = await renderPagedList("ol.history.card", "Show older changes", async (limit) =>
    (await callApi("ListChanges", { limit })).map(renderChangeRow),
  );
  return [renderHistoryHeader("#history"), list ?? renderEmptyState("Nothing has happened yet")];
}

/**
 * Return the row of one change, with a button if the daemon can undo it, and otherwise the reason.
 * @param {Api.Change} change
 */
function renderChangeRow({ id, kind, summary, time, actor, edits, undone_by: undoneBy, ...change }) {
  const buttonText = kind === "undo" ? "Redo" : "Undo";
  const undoChange = () => navigateAfter(applyChange("Undo", { change_id: id }));
  const attributeEdits = edits.filter(({ field }) => isAttributeField(field));
  const undoError = change.undo_error.replace(`change ${id} (${summary}) `, "");
  return createElement(
    undoneBy ? "li.list-item.undone" : "li.list-item",
    null,
    renderRowText(
      createElement("span", null, renderDaemonMessage(summary)),
      ...attributeEdits.slice(0, MAX_LISTED_EDITS).map((edit) => joinDetails(edit.label, formatEdit(edit))),
      attributeEdits.length > MAX_LISTED_EDITS && "…",
      joinDetails(`Change ${id}`, formatDateTime(time), actor, undoneBy && `undone by change ${undoneBy}`),
      !undoneBy && undoError && renderDaemonMessage(undoError),
    ),
    change.can_undo && renderButton("", buttonText, undoChange, { "aria-label": `${buttonText} change ${id}` }),
  );
}
