// The token list. Hovering over a token highlights the tokens that it attends to.

import { computeIntensity, getBoostedMax } from "./colormap.js";
import { createElement, getElement, scrollToChild } from "./dom.js";
import { outlineRow } from "./heatmap.js";

const container = getElement("tokens");
let spans = [];
let labels = [];
let topColumns = []; // for each position, its largest weights: { index, weight }, in descending order
let highlightedSpans = [];
let selectedPosition = 0;

const createTokenLabel = (position) => createElement("code", {}, labels[position]);
const createPercentLabel = (weight) => createElement("b", {}, `${(100 * weight).toFixed(weight < 0.1 ? 1 : 0)}%`);

/** Updates only the old and new highlighted spans, so the cost is independent of the token count. */
export function selectToken(position = selectedPosition) {
  if (!spans[position]) return;
  for (const span of highlightedSpans) span.style.removeProperty("--intensity");
  spans[selectedPosition]?.classList.remove("selected");
  selectedPosition = position;
  spans[position].classList.add("selected");
  const columns = topColumns[position];
  const maxWeight = getElement("boost").checked
    ? getBoostedMax(columns.filter(({ index }) => index).map(({ weight }) => weight))
    : 1;
  for (const { index, weight } of columns) {
    spans[index].style.setProperty("--intensity", computeIntensity(weight, maxWeight));
  }
  highlightedSpans = columns.map(({ index }) => spans[index]);
  const topLabels = columns
    .slice(0, 3)
    .flatMap(({ index, weight }) => [" ", createTokenLabel(index), " ", createPercentLabel(weight)]);
  getElement("selection-info").replaceChildren(createTokenLabel(position), " looks at", ...topLabels);
  outlineRow(position);
}

/** Selects the row of one heat map cell, and shows the cell's weight. */
export function selectCell(row, col, weight) {
  const describeGroup = ({ start, stop }) =>
    stop - start > 1 ? `tokens ${start}–${stop - 1}` : createTokenLabel(start);
  selectToken(row.start);
  const children = [describeGroup(row), " → ", describeGroup(col), " ", createPercentLabel(weight)];
  getElement("selection-info").replaceChildren(...children);
}

export function setUpTokens() {
  container.onpointerover = ({ target }) => selectToken(spans.indexOf(target));
  container.onkeydown = (event) => {
    const position = {
      ArrowLeft: selectedPosition - 1,
      ArrowRight: selectedPosition + 1,
      Home: 0,
      End: spans.length - 1,
    }[event.key];
    if (!spans[position]) return;
    event.preventDefault();
    selectToken(position);
    scrollToChild(container, spans[position]);
  };
}

/** Returns each token's label. Text comes from the offsets, so a character split over tokens shows once, whole. */
export function showTokens({ text, offsets, tokens, spans: namedRanges }) {
  const characters = [...text];
  const sliceText = (start, stop) => characters.slice(start, stop).join("");
  const firstOutput = namedRanges.output?.[0] ?? Infinity;
  labels = offsets.map(
    ([start, stop], position) => (sliceText(start, stop) || tokens[position]).replaceAll("\n", "↵").trim() || "␣",
  );
  let displayedLength = 0;
  spans = offsets.map(([, stop], position) => {
    const tokenText = sliceText(displayedLength, stop).replaceAll("\n", "↵\n");
    displayedLength = Math.max(displayedLength, stop);
    return createElement("span", { className: position < firstOutput ? "" : "output" }, tokenText);
  });
  container.replaceChildren(...spans);
  selectedPosition = Math.min(firstOutput, spans.length) - 1; // its row predicts the first output token
  scrollToChild(container, spans[selectedPosition]);
  return labels;
}

/** Takes an /attention response with `top_cols` for one head. */
export function setTopColumns({ indices: [indices], weights: [weights] }) {
  topColumns = indices.map((row, position) =>
    row.map((index, rank) => ({ index, weight: weights[position][rank] })).filter(({ index }) => index >= 0),
  );
  selectToken();
}
