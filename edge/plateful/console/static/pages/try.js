/** @file The Try page, which tests the device on one dish, a tray, or a shelf before and after. */

import { callApi } from "../api.js";
import { isFoodClass, renderNoClassesState } from "../class-list.js";
import { createElement, setChildren } from "../dom.js";
import { draftsLoaded } from "../drafts.js";
import { renderModeSelector } from "../mode-selector.js";
import { readStorage, writeStorage } from "../storage.js";
import { renderPageHeader } from "../ui.js";
import { createImageView } from "./try-image.js";
import { createShelfView } from "./try-shelf.js";

/** @type {Array<[string, string]>} */
const MODE_OPTIONS = [
  ["dish", "One dish"],
  ["tray", "A tray"],
  ["shelf", "A shelf"],
];

/**
 * Return the Try page. The query parameter `mode` overrides the mode of the last visit.
 * @type {PageRenderer}
 */
export async function renderTryPage(query, signal) {
  const [classes, menus] = await Promise.all([callApi("ListClasses"), callApi("ListMenus"), draftsLoaded]);
  if (signal.aborted || !classes.some(isFoodClass)) return [renderPageHeader("Try"), renderNoClassesState()];
  const requestedMode = query.get("mode") ?? readStorage("mode");
  const initialMode = MODE_OPTIONS.some(([mode]) => mode === requestedMode) ? requestedMode : "dish";
  if (query.size) history.replaceState(null, "", "#try");
  const viewContainer = createElement("div.stack");
  let viewAbortController = new AbortController();
  /** @type {() => unknown} */
  let classifyAgain;

  const hasDefaultMenu = menus.some((menu) => menu.is_default);
  const menuSelect = createElement(
    "select",
    { "aria-label": "Menu", onchange: () => classifyAgain() },
    createElement("option", { value: "" }, hasDefaultMenu ? "Default menu" : "All classes"),
    hasDefaultMenu && createElement("option", { value: "*" }, "All classes"),
    menus.map(({ name }) => createElement("option", { value: name }, `Menu: ${name}`)),
  );

  /** @param {string} mode */
  function showMode(mode) {
    writeStorage("mode", mode);
    viewAbortController.abort();
    viewAbortController = new AbortController();
    const options = { getMenu: () => menuSelect.value, signal: viewAbortController.signal };
    const modeView =
      mode === "shelf"
        ? createShelfView(options)
        : createImageView({ ...options, classes, isTrayMode: mode === "tray" });
    classifyAgain = modeView.classifyAgain;
    setChildren(viewContainer, modeView.view);
  }

  signal.addEventListener("abort", () => viewAbortController.abort());
  showMode(initialMode);
  const modeSelector = renderModeSelector("What to try", MODE_OPTIONS, initialMode, showMode);
  return [
    renderPageHeader("Try", menus.length > 0 && menuSelect),
    createElement("div.stack", null, modeSelector, viewContainer),
  ];
}
