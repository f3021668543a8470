/** @file A list that shows its first rows, and more on request. */

import { createElement, setChildren } from "./dom.js";
import { renderButton } from "./ui.js";

/** How many rows are listed at first, and how many the button adds. */
const PAGE_SIZE = 50;

/** The number of rows that the page at `hash` has been extended to, which a refresh keeps. */
let extension = { hash: "", limit: PAGE_SIZE };

/**
 * Return a list of `loadRows(limit)` above a button that loads more, or undefined if there are no rows.
 * @param {string} selector The list's, as for `createElement`.
 * @param {string} buttonText
 * @param {(limit: number) => Promise<HTMLElement[]>} loadRows Returns the first `limit` rows.
 */
export async function renderPagedList(selector, buttonText, loadRows) {
  const { hash } = location;
  if (extension.hash !== hash) extension = { hash, limit: PAGE_SIZE };
  const list = createElement(selector);
  const moreButton = renderButton("", buttonText, async () => {
    const firstNewIndex = list.children.length;
    const rows = await showRows(firstNewIndex + PAGE_SIZE);
    if (list.isConnected) extension = { hash, limit: firstNewIndex + PAGE_SIZE };
    if (rows[firstNewIndex]) Object.assign(rows[firstNewIndex], { tabIndex: -1 }).focus();
  });

  /** @param {number} limit */
  async function showRows(limit) {
    const rows = await loadRows(limit + 1);
    setChildren(list, rows.slice(0, limit));
    moreButton.hidden = rows.length <= limit;
    return rows;
  }

  return (await showRows(extension.limit)).length ? createElement("div.stack", null, list, moreButton) : undefined;
}
