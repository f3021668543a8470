/** @file Navigation between pages, which the URL fragment identifies. */

/**
 * Return the fragment of the page `route` with the `query` parameters.
 * @param {string} route
 * @param {Record<string, string>} query
 */
export const formatPageUrl = (route, query) => `#${route}?${new URLSearchParams(query)}`;

/** Return the fragment of the detail page of the class with this label or id. @param {string} label */
export const formatClassUrl = (label) => formatPageUrl("class", { label });

/** Show the page at `hash`. @param {string} hash */
export function navigateTo(hash) {
  if (hash === location.hash) return refreshPage();
  history.pushState(null, "", hash);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Render the current page again, with new data. */
export function refreshPage() {
  dispatchEvent(new Event("refreshpage"));
}

/** Refresh the current page, whichever it is by now, unless it is self-updating. */
export function refreshStalePage() {
  dispatchEvent(new Event("stalepage"));
}

/**
 * Return the result of `operation`, and then show the page at `hash`, by default the current one.
 * A user who has navigated elsewhere in the meantime stays there.
 * @template T
 * @param {Promise<T>} operation
 * @param {string} [hash]
 */
export async function navigateAfter(operation, hash = location.hash) {
  const initialHash = location.hash;
  const result = await operation;
  if (location.hash === initialHash) navigateTo(hash);
  else refreshStalePage();
  return result;
}
