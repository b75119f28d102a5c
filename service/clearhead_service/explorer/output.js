// The generated text, and the baseline that is generated without ablation.

import { createElement, getElement } from "./dom.js";

/** Highlights `text` from its first difference from `baseline`, if that is defined. */
export function showOutput(text, baseline) {
  const [characters, baselineCharacters] = [[...text], [...(baseline ?? text)]];
  const firstDifference = characters.findIndex((character, index) => character !== baselineCharacters[index]);
  const prefixLength = firstDifference < 0 ? characters.length : firstDifference;
  getElement("output").replaceChildren(characters.slice(0, prefixLength).join(""));
  if (firstDifference >= 0) {
    getElement("output").append(createElement("mark", {}, characters.slice(prefixLength).join("")));
  }
  getElement("baseline").textContent = baseline ?? "";
  getElement("comparison").hidden = baseline === undefined;
}

export function showAblatedHeads(names, onToggle) {
  const createChip = (name) =>
    createElement(
      "button",
      { className: "chip", ariaLabel: `Switch ${name} on`, onclick: () => onToggle(name) },
      `${name} ×`,
    );
  const label = createElement("span", { className: "hint" }, "Without");
  getElement("ablated-heads").replaceChildren(label, ...names.map(createChip));
  getElement("ablated-heads").hidden = !names.length;
}
