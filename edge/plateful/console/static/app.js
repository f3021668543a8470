/** @file The entry point: the router, which renders the page that the URL names. */

import { callApi } from "./api.js";
import { getStaticElement, setChildren } from "./dom.js";
import "./double-tap.js";
import "./focus.js";
import { logIn } from "./login.js";
import { refreshPage, refreshStalePage } from "./navigation.js";
import { DEFAULT_ROUTE, ROUTES } from "./routes.js";
import { renderButton, renderEmptyState, renderError, renderHint, showError } from "./ui.js";

/** After this long, a placeholder replaces the previous page while the next one loads. A heuristic. */
const SLOW_LOAD_MS = 3000;

const mainElement = getStaticElement("main");
/** @type {AbortController | undefined} */
let pageAbortController;

/** Return the route that the URL fragment names, and its query parameters. */
function parseLocation() {
  const [name, queryString] = location.hash.slice(1).split(/\?(.*)/);
  return { route: ROUTES.get(name) ?? DEFAULT_ROUTE, query: new URLSearchParams(queryString) };
}

/**
 * Render the current route. A refresh keeps the open dialogs, the scroll offset and the focus.
 * @param {boolean} isRefresh
 */
async function showCurrentRoute(isRefresh) {
  const { route, query } = parseLocation();
  const isNavigation = !isRefresh || mainElement.inert;
  for (const link of getStaticElement("nav").querySelectorAll("a")) {
    const isCurrent = link.hash === `#${route.tab}`;
    link.setAttribute("aria-current", isCurrent ? "page" : "false");
    if (isCurrent) document.title = `${link.lastChild?.textContent} · Plateful`;
  }
  pageAbortController?.abort();
  pageAbortController = new AbortController();
  const { signal } = pageAbortController;
  mainElement.setAttribute("aria-busy", "true");
  let slowLoadTimer;
  if (isNavigation) {
    for (const dialog of document.querySelectorAll("dialog")) if (!dialog.matches(".login")) dialog.close();
    mainElement.inert = true;
    slowLoadTimer = setTimeout(() => signal.aborted || showContent(renderSlowLoadPage(), true), SLOW_LOAD_MS);
  }
  const content = await route.renderPage(query, signal).catch(renderErrorPage);
  clearTimeout(slowLoadTimer);
  if (signal.aborted) return;
  showContent(content, isNavigation);
  // The page itself reports a device that is unreachable.
  callApi("GetStatus", {}, { signal }).then(showReviewCount, () => {});
}

/** Show the length of the review queue on its tab. @param {Api.Status} status */
function showReviewCount({ review_queue_entries: entryCount }) {
  setChildren(getStaticElement("#review-count"), entryCount && `${entryCount}`);
}

/**
 * Replace the page with `content`.
 * @param {Content} content
 * @param {boolean} isNavigation
 */
function showContent(content, isNavigation) {
  const scrollOffset = isNavigation ? 0 : scrollY;
  mainElement.inert = false;
  mainElement.removeAttribute("aria-busy");
  setChildren(mainElement, content);
  if (isNavigation && !document.querySelector("dialog[open]")) mainElement.focus({ preventScroll: true });
  scrollTo(0, scrollOffset);
}

/** Return the placeholder of a page whose data has not arrived. */
const renderSlowLoadPage = () =>
  renderEmptyState(
    "Waiting for the device",
    renderHint("It has not responded yet."),
    renderButton("", "Try again", refreshPage),
  );

/** Return the content that replaces a page whose render function threw `error`. @param {unknown} error */
const renderErrorPage = (error) =>
  renderEmptyState("This page cannot be shown", renderError(error), renderButton("primary", "Try again", refreshPage));

const hasTokenInUrl = () => location.hash.startsWith("#token=");

/**
 * Log in with the session token in the URL fragment, and replace the URL with `restoredUrl`.
 * @param {string} restoredUrl
 */
async function consumeSessionToken(restoredUrl) {
  const { hash } = location;
  history.replaceState(null, "", restoredUrl);
  await logIn(hash).catch(showError);
}

if (hasTokenInUrl()) await consumeSessionToken(location.pathname);
addEventListener("hashchange", ({ oldURL }) =>
  hasTokenInUrl() ? consumeSessionToken(oldURL) : showCurrentRoute(false),
);
addEventListener("refreshpage", () => showCurrentRoute(true));
addEventListener("stalepage", () => parseLocation().route.isSelfUpdating || showCurrentRoute(true));
document.addEventListener("visibilitychange", () => document.hidden || refreshStalePage());
showCurrentRoute(false);
