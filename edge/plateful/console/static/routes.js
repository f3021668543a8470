/** @file The pages, by the name in the URL fragment. */

import { renderClassDetailPage } from "./pages/class-detail.js";
import { renderClassStatisticsPage } from "./pages/class-statistics.js";
import { renderClassesPage } from "./pages/classes.js";
import { renderDecisionsPage } from "./pages/decisions.js";
import { renderHistoryPage } from "./pages/history.js";
import { renderMenuEditorPage } from "./pages/menu-editor.js";
import { renderMenuImportPage } from "./pages/menu-import.js";
import { renderMenusPage } from "./pages/menus.js";
import { renderReviewPage } from "./pages/review.js";
import { renderStatusPage } from "./pages/status.js";
import { renderTeachPage } from "./pages/teach.js";
import { renderTryPage } from "./pages/try.js";

/**
 * @typedef {object} Route
 * @property {PageRenderer} renderPage
 * @property {string} tab The route of the navigation link that is marked as current.
 * @property {boolean} [isSelfUpdating] Whether it has state that a refresh would lose, such as a live camera.
 */

/** @type {Route} */
export const DEFAULT_ROUTE = { renderPage: renderTeachPage, tab: "teach", isSelfUpdating: true };

/** @type {Map<string, Route>} */
export const ROUTES = new Map([
  ["teach", DEFAULT_ROUTE],
  ["try", { renderPage: renderTryPage, tab: "try", isSelfUpdating: true }],
  ["classes", { renderPage: renderClassesPage, tab: "classes" }],
  ["class", { renderPage: renderClassDetailPage, tab: "classes" }],
  ["statistics", { renderPage: renderClassStatisticsPage, tab: "classes" }],
  ["menus", { renderPage: renderMenusPage, tab: "menus" }],
  ["menu", { renderPage: renderMenuEditorPage, tab: "menus" }],
  ["menu-import", { renderPage: renderMenuImportPage, tab: "menus", isSelfUpdating: true }],
  ["review", { renderPage: renderReviewPage, tab: "review" }],
  ["decisions", { renderPage: renderDecisionsPage, tab: "history", isSelfUpdating: true }],
  ["history", { renderPage: renderHistoryPage, tab: "history" }],
  ["status", { renderPage: renderStatusPage, tab: "status" }],
]);
