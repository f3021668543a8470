/** @file Access to localStorage that tolerates a browser that blocks it. */

/** Return the value stored under `key`, or "" if there is none or storage is blocked. @param {string} key */
export function readStorage(key) {
  try {
    return localStorage.getItem(key) ?? "";
  } catch {
    return "";
  }
}

/**
 * Store `value` under `key`, unless storage is blocked.
 * @param {string} key
 * @param {string} value
 */
export function writeStorage(key, value) {
  try {
    localStorage.setItem(key, value);
  } catch {
    // The caller's copy in memory lasts until the tab closes.
  }
}
