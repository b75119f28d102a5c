// A thumbnail of every head, ordered by layer or sorted by a statistic.

import { drawWeights } from "./colormap.js";
import { createElement, getElement, scrollToChild } from "./dom.js";
import { STAT_DESCRIPTIONS, formatStat } from "./stats.js";

const grid = getElement("grid");
let thumbnails = []; // { name, button, map, stats }, layer by layer
let headsPerLayer = 0;
let isAscending = false;

const createAxisLabel = (label, side = "left") => createElement("span", { className: "axis " + side }, label);

/** Heads whose `stat` is null come last in both directions. */
function sortThumbnails(stat, ascending) {
  const getSortKey = ({ stats }) => (stats[stat] === null ? Number.MAX_VALUE : ascending ? stats[stat] : -stats[stat]);
  return thumbnails.toSorted((a, b) => getSortKey(a) - getSortKey(b));
}

function layOutGrid() {
  const stat = getElement("sort").value;
  getElement("sort-hint").textContent =
    STAT_DESCRIPTIONS[stat] ?? "One row per layer, one column per head. Click a head to open it.";
  getElement("reverse").hidden = !stat;
  getElement("reverse").textContent = isAscending ? "Lowest first" : "Highest first";
  grid.classList.toggle("sorted", Boolean(stat));
  grid.style.setProperty("--head-count", headsPerLayer);
  if (stat) {
    for (const { button, stats } of thumbnails) button.querySelector("data").textContent = formatStat(stats[stat]);
    grid.replaceChildren(...sortThumbnails(stat, isAscending).map((thumbnail) => thumbnail.button));
  } else {
    const columnLabels = Array.from({ length: headsPerLayer }, (_, head) => createAxisLabel(`.${head}`, "top"));
    const items = thumbnails.flatMap(({ button }, index) =>
      index % headsPerLayer ? [button] : [createAxisLabel(index / headsPerLayer), button],
    );
    grid.replaceChildren(createAxisLabel(""), ...columnLabels, ...items);
  }
}

export function setUpGrid() {
  const createOption = (stat) => createElement("option", { value: stat }, `By ${stat}`);
  getElement("sort").append(...Object.keys(STAT_DESCRIPTIONS).map(createOption));
  const applySortOrder = () => {
    layOutGrid();
    grid.scrollTop = 0;
  };
  getElement("sort").onchange = applySortOrder;
  getElement("reverse").onclick = () => {
    isAscending = !isAscending;
    applySortOrder();
  };
}

/** `mapResponse` and `statsResponse` are /attention responses for all heads. */
export function showGrid(mapResponse, statsResponse, headCount, onSelect) {
  headsPerLayer = headCount;
  thumbnails = mapResponse.heads.map((name, index) => ({
    name,
    map: mapResponse.weights[index],
    stats: Object.fromEntries(Object.entries(statsResponse.stats).map(([stat, values]) => [stat, values[index]])),
    button: createElement(
      "button",
      { className: "thumbnail", title: `Head ${name}`, ariaLabel: `Head ${name}`, onclick: () => onSelect(name) },
      createElement("canvas"),
      createElement("span", {}, createElement("b", {}, name), createElement("data")),
    ),
  }));
  drawThumbnails();
  layOutGrid();
}

export function drawThumbnails() {
  for (const { button, map } of thumbnails) drawWeights(button.firstChild, map, getElement("boost").checked);
}

export function updateHeadStates(selectedHead, ablatedHeads) {
  for (const { name, button } of thumbnails) {
    button.ariaPressed = name === selectedHead;
    button.classList.toggle("ablated", ablatedHeads.includes(name));
    if (name === selectedHead) scrollToChild(grid, button);
  }
}

export const getHeadStats = (name) => thumbnails.find((thumbnail) => thumbnail.name === name).stats;

/** The strongest induction head, or the strongest previous-token head if no token repeats. */
export const getDefaultHead = () =>
  sortThumbnails(thumbnails[0].stats.induction === null ? "previous" : "induction")[0].name;
