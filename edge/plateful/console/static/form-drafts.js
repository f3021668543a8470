/** @file Unsaved input, kept for each tab so that it outlives a refresh, navigation and a reload. */

/**
 * The draft of one form. It must be serializable as JSON.
 * @template T
 */
export class FormDraft {
  /** The drafts by key, for a browser that blocks sessionStorage. @type {Map<string, string>} */
  static #serializedDrafts = new Map();

  /** @param {string} key */
  constructor(key) {
    this.key = `form ${key}`;
  }

  /** Return a copy of the draft, or null if there is none. @returns {T | null} */
  read() {
    let serializedDraft = FormDraft.#serializedDrafts.get(this.key);
    try {
      serializedDraft ??= sessionStorage.getItem(this.key) ?? undefined;
    } catch {
      // The copy in memory lasts until a reload.
    }
    return JSON.parse(serializedDraft ?? "null");
  }

  /** Replace the draft; null discards it. @param {T | null} draft */
  write(draft) {
    const serializedDraft = JSON.stringify(draft);
    FormDraft.#serializedDrafts.set(this.key, serializedDraft);
    try {
      sessionStorage.setItem(this.key, serializedDraft);
    } catch {
      // As in `read`.
    }
  }
}
