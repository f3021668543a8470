/** @file The login dialog. It opens over the current page, which keeps its state. */

import { ConsoleError, hasReason, sendRequest, setSessionToken } from "./api.js";
import { createElement } from "./dom.js";
import { openDialog, renderField, renderHint, renderMessage } from "./ui.js";

/** @type {HTMLDialogElement | undefined} */
let loginDialog;

/** Use `token` from now on, and close the login dialog. @param {string} token */
function useToken(token) {
  const dialog = loginDialog;
  loginDialog = undefined;
  dialog?.close();
  setSessionToken(token);
}

/**
 * Use the token in `text`, which is the token itself or a whole login URL. An invalid one replaces nothing.
 * @param {string} text
 * @throws {ConsoleError}
 */
export async function logIn(text) {
  const token = text.replace(/^.*token=/s, "").replace(/[^\w-]/g, "");
  await sendRequest("CheckToken", token).catch((error) => {
    if (!hasReason(error, "UNAUTHENTICATED")) throw error;
    throw new ConsoleError("INVALID_TOKEN", "that is not this console's token. Copy the latest link from its terminal");
  });
  useToken(token);
}

/** Open the dialog that prompts for the session token, unless it is already open. */
function openLoginDialog() {
  if (loginDialog?.open) return;
  const tokenInput = createElement("input", { type: "password", required: true, autocomplete: "off" });
  const instructions =
    "Scan the QR code or open the link that `plateful console` printed, or paste it here. Each start of the console makes a new one.";
  const dialog = openDialog({
    title: "Log in",
    body: [renderHint(renderMessage(instructions)), renderField("Link or token", tokenInput)],
    submitText: "Log in",
    cancelText: "",
    onSubmit: () => logIn(tokenInput.value),
  });
  dialog.classList.add("login");
  // Requests wait for the login, so Escape must not leave the page without the dialog.
  dialog.addEventListener("close", () => loginDialog === dialog && openLoginDialog());
  loginDialog = dialog;
}

addEventListener("unauthenticated", openLoginDialog);
// A scanned QR code opens a new tab, which stores the token for this one too.
addEventListener("storage", ({ key, newValue }) => key === "token" && newValue && useToken(newValue));
