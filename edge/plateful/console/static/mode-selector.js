/** @file The segmented control that selects a page's mode. */

import { createElement } from "./dom.js";

/**
 * Return a group of radio buttons.
 * @template {string} M
 * @param {string} groupName
 * @param {Array<[mode: M, title: string]>} options
 * @param {string} selectedMode
 * @param {(mode: M) => void} onSelect
 */
export function renderModeSelector(groupName, options, selectedMode, onSelect) {
  const labels = options.map(([mode, title]) => {
    const onchange = () => onSelect(mode);
    const input = createElement("input", {
      type: "radio",
      name: "mode",
      "aria-label": title,
      checked: mode === selectedMode,
      onchange,
    });
    return createElement("label", null, input, title);
  });
  return createElement("div.segmented-control.mode-selector", { role: "radiogroup", "aria-label": groupName }, labels);
}
