/** @file The client of the console's JSON API, and the session token that authenticates it. */

import { readStorage, writeStorage } from "./storage.js";
import { replaceDaemonTerms } from "./text.js";

/** The timeouts that end a request whose response was lost. Heuristics; the console's own for a read is 30 s. */
const [REQUEST_TIMEOUT_MS, SLOW_REQUEST_TIMEOUT_MS] = [45_000, 600_000];
/** The routes that upload a file, run a network or may download one. @type {Array<keyof Api.Routes>} */
const SLOW_ROUTES = [
  "AcceptReviewEntries",
  "Classify",
  "ClassifyItems",
  "Correct",
  "DiffShelves",
  "ImportMenu",
  "Learn",
  "ListSheetHeadings",
  "NormalizeImage",
  "PreviewMenuImport",
  "TeachByName",
];
/** How often a write is checked and sent again after another change overtook it. A heuristic. */
const MAX_WRITE_ATTEMPTS = 5;

let sessionToken = readStorage("token");
/** The callbacks that resend the requests that wait for a new token. @type {Array<(value?: unknown) => void>} */
const tokenListeners = [];

/** An expected error, with a machine-readable `reason` and a `message` for the technician. */
export class ConsoleError extends Error {
  /** @param {string} reason @param {string} message */
  constructor(reason, message) {
    super(message);
    this.reason = reason;
  }
}

/**
 * Return whether `error` is a ConsoleError with one of `reasons`.
 * @param {unknown} error
 * @param {...string} reasons
 */
export const hasReason = (error, ...reasons) => error instanceof ConsoleError && reasons.includes(error.reason);

/** Return whether the write request that threw `error` may have been applied. @param {unknown} error */
export const isOutcomeUnknown = (error) => hasReason(error, "NETWORK_ERROR", "TIMED_OUT", "UNAVAILABLE");

/** Set and persist the session token, and resend the requests that wait for it. @param {string} token */
export function setSessionToken(token) {
  sessionToken = token;
  writeStorage("token", token);
  for (const resendRequest of tokenListeners.splice(0)) resendRequest();
}

/**
 * Return the response to one `POST api/${route}` with `token`: parsed JSON, or a JPEG Blob.
 * @param {keyof Api.Routes} route
 * @param {string} token
 * @param {object} [body]
 * @param {RequestInit} [fetchOptions]
 * @throws {ConsoleError}
 */
export async function sendRequest(route, token, body = {}, fetchOptions = {}) {
  let response, content;
  try {
    response = await fetch(`api/${route}`, {
      method: "POST",
      headers: { Authorization: `Bearer ${token}` },
      body: body instanceof Blob ? body : JSON.stringify(body),
      signal: AbortSignal.timeout(SLOW_ROUTES.includes(route) ? SLOW_REQUEST_TIMEOUT_MS : REQUEST_TIMEOUT_MS),
      ...fetchOptions,
    });
    const isJson = response.headers.get("Content-Type") === "application/json";
    content = await (isJson ? response.json() : response.blob());
  } catch {
    throw new ConsoleError(
      "NETWORK_ERROR",
      "the console does not respond. Check the network, and that `plateful console` is running",
    );
  }
  if (response.ok) return content;
  throw new ConsoleError(
    content.reason ?? "INTERNAL_ERROR",
    replaceDaemonTerms(
      content.message ?? `the console failed with status ${response.status}; its terminal shows the cause`,
    ),
  );
}

/**
 * Return the response to a request. `body` is a file or the request's fields.
 * If the token is rejected, this dispatches the "unauthenticated" event, and resends the request after the login.
 * @template {keyof Api.Routes} R
 * @param {R} route
 * @param {Api.Routes[R]["request"]} [body]
 * @param {RequestInit} [fetchOptions]
 * @returns {Promise<Api.Routes[R]["response"]>}
 * @throws {ConsoleError}
 */
export async function callApi(route, body, fetchOptions) {
  while (true) {
    const token = sessionToken;
    try {
      return await sendRequest(route, token, body, fetchOptions);
    } catch (error) {
      if (!hasReason(error, "UNAUTHENTICATED")) throw error;
    }
    if (token !== sessionToken) continue;
    dispatchEvent(new Event("unauthenticated"));
    await new Promise((resolve) => tokenListeners.push(resolve));
  }
}

/** Return a random idempotency key. */
export const generateRequestId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/**
 * Return the change in the response to a write request, or undefined if nothing was changed.
 * @param {object} response
 */
export const getChange = (response) =>
  /** @type {Api.Change | undefined} */ ("summary" in response ? response : Reflect.get(response, "change"));

/**
 * The options that each serialized write request whose outcome is unknown was sent with.
 * @type {Map<string, {request_id: string, expected_revision?: number}>}
 */
const unacknowledgedOptions = new Map();

/**
 * Return the options of a new write request, at a revision at which `checkPrecondition` passed.
 * @param {() => Promise<unknown>} [checkPrecondition]
 */
async function buildChangeOptions(checkPrecondition) {
  const revision = checkPrecondition && (await callApi("GetStatus")).revision;
  await checkPrecondition?.();
  return { request_id: generateRequestId(), expected_revision: revision };
}

/**
 * Return the response to a request that makes a change.
 * If the response is lost, an identical retry reuses the request id, so the change is applied once.
 * A caller that passes its own `request_id` must check whether the returned change is still in effect.
 * @template {ChangeRoute} R
 * @param {R} route
 * @param {Api.Routes[R]["request"]} body
 * @param {() => Promise<unknown>} [checkPrecondition] Reads the device, and throws if the request would overwrite
 *   another change. The write is then a compare-and-swap on the revision, so an unrelated change does not fail it.
 * @returns {Promise<Api.Routes[R]["response"]>}
 */
export async function callWriteApi(route, body, checkPrecondition) {
  dispatchEvent(new Event("writestart"));
  if (body.request_id) return callApi(route, body);
  const serializedRequest = route + JSON.stringify(body);
  for (let attemptCount = 1; ; attemptCount++) {
    const options = unacknowledgedOptions.get(serializedRequest) ?? (await buildChangeOptions(checkPrecondition));
    unacknowledgedOptions.delete(serializedRequest);
    try {
      const response = await callApi(route, { ...body, ...options });
      // After an acknowledged write, a repeat of an older request is a new change and not a retry.
      unacknowledgedOptions.clear();
      if (!getChange(response)?.undone_by) return response;
    } catch (error) {
      if (hasReason(error, "STALE_REVISION") && attemptCount < MAX_WRITE_ATTEMPTS) continue;
      if (!isOutcomeUnknown(error)) throw error;
      unacknowledgedOptions.set(serializedRequest, options);
      const { reason, message } = /** @type {ConsoleError} */ (error);
      throw new ConsoleError(reason, `${message}. The change may have been saved; repeating it is safe`);
    }
  }
}
