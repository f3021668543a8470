/** @file The Classes page: a searchable list of all classes. */

import { fetchAllClasses, renderClassSummary, renderNoClassesState, renderSearchableList } from "../class-list.js";
import { createElement } from "../dom.js";
import { formatClassUrl } from "../navigation.js";
import { formatCount } from "../text.js";
import { renderHint, renderPageHeader, renderPageTabs } from "../ui.js";

// Module state, so that the search is restored on returning from a class's page.
let searchQuery = "";

/** Return the header of the pages that list classes. @param {string} currentUrl */
export const renderClassesHeader = (currentUrl) =>
  renderPageHeader("Classes", renderPageTabs({ All: "#classes", "Worst first": "#statistics" }, currentUrl));

/** Return the Classes page. @type {PageRenderer} */
export async function renderClassesPage() {
  const classes = await fetchAllClasses();
  if (!classes.length) return [renderPageHeader("Classes"), renderNoClassesState()];
  const { searchInput, resultList } = renderSearchableList(
    classes,
    (classInfo) => createElement("a.list-item", { href: formatClassUrl(classInfo.id) }, renderClassSummary(classInfo)),
    { value: searchQuery },
  );
  searchInput.addEventListener("input", () => (searchQuery = searchInput.value));
  const countHint = renderHint(formatCount(classes.length, "class", "classes"));
  return [
    renderClassesHeader("#classes"),
    createElement("div.stack.card-list", null, searchInput, resultList, countHint),
  ];
}
