/** @file The components that all pages share: notices, buttons and dialogs. */

import { ConsoleError, callWriteApi, getChange } from "./api.js";
import { createElement, createIcon, setChildren } from "./dom.js";
import { refreshStalePage } from "./navigation.js";
import { QUOTED_TEXT_PATTERN, replaceDaemonTerms } from "./text.js";
import { clearToasts, showToast } from "./toast.js";

export { showToast };

/** Matches the reasons of errors that mean that the device has changed since the page was rendered. */
const STALE_PAGE_REASON_PATTERN = /_NOT_FOUND$|^(CANNOT_UNDO|EDIT_CONFLICT)$/;

/** Return `name` in an element that isolates its text direction from the surrounding text. @param {string} name */
export const renderName = (name) => createElement("bdi", null, name);

/** Return a paragraph of secondary text. @param {...Content} children */
export const renderHint = (...children) => createElement("p.muted", null, children);

/**
 * Return a notice.
 * @param {"success" | "warning" | "error"} severity
 * @param {...Content} children
 */
export const renderNotice = (severity, ...children) =>
  createElement(`p.notice.${severity}`, severity === "error" ? { role: "alert" } : null, children);

/** Return the nodes of the message of `error`. An unexpected error is also logged. @param {unknown} error */
function renderErrorMessage(error) {
  if (!(error instanceof ConsoleError)) reportError(error);
  return renderMessage(error instanceof Error ? error.message : `${error}`);
}

/** Return a notice with the message of `error`. @param {unknown} error */
export const renderError = (error) => renderNotice("error", renderErrorMessage(error));

/**
 * Return `input` inside a label with the text `title`.
 * @param {string} title
 * @param {Content} input
 */
export const renderField = (title, input) =>
  createElement("label.field", null, createElement("span", null, title), input);

/**
 * Return the placeholder of a page that has no content.
 * @param {Content} title
 * @param {...Content} children
 */
export const renderEmptyState = (title, ...children) =>
  createElement("div.empty-state", null, createElement("h2", null, title), children);

/**
 * Return a page's title, with `actions` beside it.
 * @param {Content} title
 * @param {...Content} actions
 */
export const renderPageHeader = (title, ...actions) =>
  createElement("div.page-header", null, createElement("h1", null, title), actions);

/** Return a bulleted list of the truthy `items`. @param {Content[]} items */
export const renderBulletList = (items) =>
  createElement(
    "ul.bullets",
    null,
    items.map((item) => item && createElement("li", null, item)),
  );

/**
 * Return a row's main text above its `details`.
 * @param {Content} text
 * @param {...Content} details
 */
export const renderRowText = (text, ...details) =>
  createElement(
    "span.list-item-text",
    null,
    text,
    details.map((line) => line && createElement("small", null, line)),
  );

/**
 * Return links to sibling pages, by title. That of `currentUrl` is marked.
 * @param {Record<string, string>} urls
 * @param {string} currentUrl
 */
export const renderPageTabs = (urls, currentUrl) =>
  createElement(
    "div.segmented-control",
    null,
    Object.entries(urls).map(([title, href]) =>
      createElement("a", { href, "aria-current": href === currentUrl }, title),
    ),
  );

/**
 * Return a link to the parent page.
 * @param {string} href
 * @param {string} title
 */
export const renderBackLink = (href, title) => createElement("a.back-link", { href }, createIcon("back"), title);

/**
 * Return the nodes of `message` as a capitalized sentence. Text in backticks becomes code, except in a quoted label.
 * @param {string} message
 */
export function renderMessage(message) {
  const sentence = message.charAt(0).toUpperCase() + message.slice(1) + (/[.?]$/.test(message) ? "" : ".");
  return sentence.split(QUOTED_TEXT_PATTERN).map((part, index) => (index % 2 ? renderQuotedText(part) : part));
}

/** Return a match of QUOTED_TEXT_PATTERN: as code, or without the escapes of Python's `repr`. @param {string} text */
function renderQuotedText(text) {
  if (text.startsWith("`")) return createElement("code", null, text.slice(1, -1));
  return text.startsWith("“") ? text : text.replace(/\\(['\\])/g, "$1");
}

/** Return the nodes of a message that the daemon wrote, such as a change's summary. @param {string} message */
export const renderDaemonMessage = (message) => renderMessage(replaceDaemonTerms(message));

/**
 * Return an event handler that runs `action` and shows any error that it throws.
 * While `action` runs, the control is marked as busy and its further events are ignored.
 * @param {(event: Event) => unknown} action
 * @returns {(event: Event) => Promise<void>}
 */
export function createActionHandler(action) {
  return async (event) => {
    event.preventDefault();
    const submitter = event instanceof SubmitEvent ? event.submitter : null;
    const control = submitter ?? /** @type {HTMLElement} */ (event.currentTarget);
    if (control.getAttribute("aria-busy")) return;
    const pageTitle = document.querySelector("h1")?.textContent;
    const actionName = control.ariaLabel ?? control.closest("dialog")?.ariaLabel ?? control.textContent;
    control.setAttribute("aria-busy", "true");
    clearToasts("error");
    try {
      await action(event);
    } catch (error) {
      if (control.isConnected) showError(error);
      else showToast("error", [`“${actionName}” failed on “${pageTitle}”. `, renderErrorMessage(error)]);
    } finally {
      control.removeAttribute("aria-busy");
    }
  };
}

/**
 * Return a button that runs `action`. `variant` is "" or class names separated by dots.
 * @param {string} variant
 * @param {Content} content
 * @param {(event: Event) => unknown} action
 * @param {ElementProperties<HTMLButtonElement>} [properties]
 */
export const renderButton = (variant, content, action, properties) =>
  createElement(
    variant ? `button.${variant}` : "button",
    { type: "button", onclick: createActionHandler(action), ...properties },
    content,
  );

/** Show `error` in the topmost open dialog, or else in a toast. @param {unknown} error */
export function showError(error) {
  const errorContainer = [...document.querySelectorAll("dialog[open] .dialog-errors")].pop();
  if (errorContainer) setChildren(errorContainer, renderError(error)).scrollIntoView({ block: "nearest" });
  else showToast("error", renderErrorMessage(error));
}

/**
 * Show a toast with the summary of `change`, and a button that undoes it and then calls `onUndo`.
 * @param {Api.Change} change
 * @param {() => unknown} [onUndo]
 */
export function showChangeToast(change, onUndo) {
  const undoButton = renderButton("text-button", "Undo", async () => {
    await applyChange("Undo", { change_id: change.id });
    refreshStalePage();
    await onUndo?.();
  });
  showToast("success", renderDaemonMessage(change.summary), change.can_undo && change.kind !== "undo" && undoButton);
}

/**
 * Return the response to a write request, after showing a toast that can undo its change.
 * @template {ChangeRoute} R
 * @param {R} route
 * @param {Api.Routes[R]["request"]} body
 * @param {() => unknown} [onUndo]
 * @param {() => Promise<unknown>} [checkPrecondition] As for `callWriteApi`.
 */
export async function applyChange(route, body, onUndo, checkPrecondition) {
  const response = await callWriteApi(route, body, checkPrecondition).catch((error) => {
    if (STALE_PAGE_REASON_PATTERN.test(error.reason)) refreshStalePage();
    throw error;
  });
  const change = getChange(response);
  if (change) showChangeToast(change, onUndo);
  else showToast("success", "Nothing was changed.");
  return response;
}

/**
 * Return the response to a write request that is made only if `checkPrecondition` passes; see `applyChange`.
 * @template {ChangeRoute} R
 * @param {R} route
 * @param {Api.Routes[R]["request"]} body
 * @param {() => Promise<unknown>} checkPrecondition
 */
export const applyCheckedChange = (route, body, checkPrecondition) =>
  applyChange(route, body, undefined, checkPrecondition);

/**
 * Return a new modal dialog, which is already open.
 * @param {object} options
 * @param {string} options.title
 * @param {Content} options.body
 * @param {string} [options.submitText]
 * @param {"primary" | "danger"} [options.submitVariant]
 * @param {() => unknown} [options.onSubmit] Runs on Enter or on the submit button. Unless it throws, the dialog closes.
 * @param {string} [options.cancelText]
 * @param {boolean} [options.isWide]
 */
export function openDialog({
  title,
  body,
  submitText,
  submitVariant = "primary",
  onSubmit,
  cancelText = "Cancel",
  isWide,
}) {
  const onsubmit = createActionHandler(async () => {
    await onSubmit?.();
    dialog.close();
  });
  const buttonRow = createElement(
    "div.row.justify-end",
    null,
    cancelText && renderButton("", cancelText, () => dialog.close()),
    submitText && createElement(`button.${submitVariant}`, null, submitText),
  );
  const form = createElement(
    "form.stack",
    { onsubmit },
    createElement("h2", null, title),
    body,
    createElement("div.dialog-errors"),
    buttonRow,
  );
  /** @type {HTMLDialogElement} */
  const dialog = createElement(isWide ? "dialog.wide" : "dialog", { "aria-label": title }, form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
