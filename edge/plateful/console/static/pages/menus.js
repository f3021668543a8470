/** @file The Menus page. A menu is a named subset of the classes, such as today's. */

import { callApi } from "../api.js";
import { fetchAllClasses, needsPhotos, renderClassSummary } from "../class-list.js";
import { createElement, createIcon } from "../dom.js";
import { formatPageUrl } from "../navigation.js";
import { formatCount, joinDetails } from "../text.js";
import { renderEmptyState, renderHint, renderName, renderPageHeader, renderRowText } from "../ui.js";

/** How many labels a menu's row lists. CSS truncates them to one line. */
const MAX_PREVIEW_LABELS = 12;

/** Return the Menus page. @type {PageRenderer} */
export async function renderMenusPage() {
  const [menus, classes] = await Promise.all([callApi("ListMenus"), fetchAllClasses()]);
  const hint = renderHint("A kiosk is only given the classes on the menu that it names, or else on the default menu.");
  const todayName = menus.find((menu) => menu.is_default)?.name ?? "today";
  const actions = createElement(
    "div.row",
    null,
    createElement("a.button.primary", { href: formatPageUrl("menu-import", { name: todayName }) }, "Set today's menu"),
    createElement("a.button", { href: "#menu" }, "New menu"),
  );
  if (!menus.length) return [renderPageHeader("Menus"), renderEmptyState("There is no menu", hint, actions)];
  const offeredIds = new Set(menus.flatMap((menu) => menu.class_ids));
  const untaughtClasses = classes.filter((classInfo) => offeredIds.has(classInfo.id) && needsPhotos(classInfo));
  return [
    renderPageHeader("Menus", actions),
    createElement(
      "div.stack.card-list",
      null,
      hint,
      createElement("ul.list", null, menus.map(renderMenuRow)),
      untaughtClasses.length && [
        createElement("h2", null, "Need photos"),
        renderHint("These are on a menu, and are never charged until they have photos."),
        createElement("ul.list", { "aria-label": "Need photos" }, untaughtClasses.map(renderUntaughtRow)),
      ],
    ),
  ];
}

/** Return the row of a class that needs photos, which links to the Teach page. @param {Api.Class} classInfo */
const renderUntaughtRow = (classInfo) =>
  createElement(
    "li",
    null,
    createElement(
      "a.list-item",
      { href: formatPageUrl("teach", { label: classInfo.label }) },
      renderClassSummary(classInfo),
      createIcon("camera"),
    ),
  );

/** Return the row of one menu, which links to its editor. @param {Api.Menu} menu */
function renderMenuRow({ name, labels, is_default: isDefault }) {
  const link = createElement(
    "a.list-item",
    { href: formatPageUrl("menu", { name }) },
    renderRowText(createElement("b", null, renderName(name)), labels.slice(0, MAX_PREVIEW_LABELS).join(", ")),
    createElement(
      "span.muted.no-shrink",
      null,
      joinDetails(isDefault && "default", formatCount(labels.length, "class", "classes")),
    ),
  );
  return createElement("li", null, link);
}
