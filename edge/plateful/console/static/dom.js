/** @file DOM construction. Strings only ever become text nodes; none is parsed as markup. */

/**
 * Return a new element. `selector` is a tag name followed by any class names.
 * @example createElement("p.notice.warning", { onclick }, "text", child)
 * @template {string} S
 * @param {S} selector
 * @param {ElementProperties<ElementOf<S>> | null} [properties]
 * @param {...Content} children
 * @returns {ElementOf<S>}
 */
export function createElement(selector, properties, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  if (classNames.length) element.className = classNames.join(" ");
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (value === undefined) continue;
    if (/^(aria-|role$|list$)/.test(key)) element.setAttribute(key, `${value}`);
    else if (key === "style") Object.assign(element.style, value);
    else Reflect.set(element, key, value);
  }
  return /** @type {ElementOf<S>} */ (setChildren(element, children));
}

/**
 * Return `element` with its children replaced. Arrays are flattened and falsy children are omitted.
 * @template {Element} E
 * @param {E} element
 * @param {...Content} children
 */
export function setChildren(element, ...children) {
  /** @param {Content} child */
  const appendChild = (child) =>
    void (Array.isArray(child) ? child.forEach(appendChild) : child && element.append(child));
  element.replaceChildren();
  appendChild(children);
  return element;
}

/** Return the element of index.html that matches `selector`. @param {string} selector */
export const getStaticElement = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** Return an SVG element that shows the symbol `#icon-${name}` of index.html. @param {string} name */
export function createIcon(name) {
  const [svg, use] = ["svg", "use"].map((tagName) => document.createElementNS("http://www.w3.org/2000/svg", tagName));
  use.setAttribute("href", `#icon-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}
