/** @file Formatting of values for display, and comparison of labels and menu names. */

const dateTimeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Return an RFC 3339 `timestamp` as a date and time in the browser's locale. @param {string} [timestamp] */
export const formatDateTime = (timestamp) => (timestamp ? dateTimeFormat.format(new Date(timestamp)) : "");

/** Return `fraction` as a whole percentage, such as "97%". @param {number} fraction */
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

/**
 * Return `count` followed by the singular or the plural noun, such as "5 photos".
 * @param {number} count
 * @param {string} singular
 */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

/** Return `byteCount` in decimal units, such as "1.5 MB". @param {number} byteCount */
export function formatBytes(byteCount) {
  const [unit, scale] = byteCount >= 1e9 ? ["GB", 1e9] : byteCount >= 1e6 ? ["MB", 1e6] : ["kB", 1e3];
  return `${(byteCount / scale).toFixed(1)} ${unit}`;
}

/** Return the truthy `parts` on one line, separated by middle dots. @param {...unknown} parts */
export const joinDetails = (...parts) => parts.filter(Boolean).join(" · ");

/**
 * Return `price` with its currency, if that is specified; "" if there is no price.
 * @param {string} [price]
 * @param {string} [currency]
 */
export const formatPrice = (price, currency) => (price ? [price, currency].filter(Boolean).join(" ") : "");

/**
 * Return the price that a class is charged at, and its SKU, kcal and allergens, on one line.
 * @param {Partial<Api.Attributes>} attributes
 */
export function formatAttributes(attributes = {}) {
  const { price, pinned_price: pinnedPrice, currency, sku, kcal, allergens = [] } = attributes;
  return joinDetails(
    formatPrice(pinnedPrice || price, currency),
    sku && `SKU ${sku}`,
    kcal !== undefined && `${kcal} kcal`,
    attributes.no_allergens ? "no allergens" : allergens.join(", "),
  );
}

/**
 * Return the comparison key of `name`, which is equal for names that the daemon treats as equal.
 * @param {string} name
 */
export const normalizeName = (name) => name.normalize("NFKC").toUpperCase().toLowerCase().split(/\s+/).join(" ").trim();

/**
 * Return whether two labels or menu names differ only in case, spacing or Unicode form.
 * @param {string} first
 * @param {string} second
 */
export const isSameName = (first, second) => normalizeName(first) === normalizeName(second);

/** Captures a quoted label or value, or code in backticks. An apostrophe inside a word opens no quotation. */
export const QUOTED_TEXT_PATTERN = /((?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|“[^”]*”|`[^`]+`))/;

/** The pages' term for each of the daemon's. @type {Record<string, string>} */
const PAGE_TERMS = {
  sample: "photo",
  samples: "photos",
  "the image": "the photo",
  images: "photos",
  on_menu: "entry on the menu",
  "->": "→",
  purge: "erase",
  purged: "erased",
  "a purge": "erasing",
};
const DAEMON_TERM_PATTERN = new RegExp(`(?<![^ (])(${Object.keys(PAGE_TERMS).join("|")})(?![\\w-]|\\.\\w)`, "g");

/** Return a `message` of the daemon in the pages' terms. Quoted text is unchanged. @param {string} message */
export const replaceDaemonTerms = (message) =>
  message
    .split(QUOTED_TEXT_PATTERN)
    .map((part, index) => (index % 2 ? part : part.replace(DAEMON_TERM_PATTERN, (term) => PAGE_TERMS[term])))
    .join("");

/** Return `labels` in quotation marks, separated by commas. @param {string[]} labels */
export const formatLabels = (labels) => labels.map((label) => `“${label}”`).join(", ");

/** Return the name of an enum's value as words, such as "dark image". @param {string} name */
export const formatEnumName = (name) =>
  `${name}`
    .replace(/^[A-Z]+_REASON_/, "")
    .replaceAll("_", " ")
    .toLowerCase();

/** The titles of the fields of the Attributes message. @type {Record<string, string>} */
export const FIELD_TITLES = {
  price: "Price",
  pinned_price: "Pinned price",
  currency: "Currency",
  sku: "SKU",
  kcal: "kcal",
  allergens: "Allergens",
  barcodes: "Barcodes",
  description: "Description",
  by_name: "Recognised by name",
};

/** The prefix of a custom attribute's field name. */
export const CUSTOM_PREFIX = "custom.";

/** Return whether `field` is an attribute, and not a class's label or state. @param {string} field */
export const isAttributeField = (field) => Object.hasOwn(FIELD_TITLES, field) || field.startsWith(CUSTOM_PREFIX);

/** Return the title of an attribute's `field`. @param {string} field */
export const formatFieldTitle = (field) => FIELD_TITLES[field] ?? field.replace(CUSTOM_PREFIX, "");

/**
 * Return an attribute's old and new value on one line.
 * @param {{field: string, old_value: string, new_value: string}} edit
 */
export const formatEdit = ({ field, old_value: oldValue, new_value: newValue }) =>
  `${formatFieldTitle(field)}: ${oldValue && `${oldValue} → `}${newValue || "not set"}`;
