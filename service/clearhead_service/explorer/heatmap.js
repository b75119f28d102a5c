// One head's attention map. Rows are queries, and columns are keys.

import { drawWeights } from "./colormap.js";
import { createElement, getElement } from "./dom.js";

const LABEL_MARGIN = 66; // CSS pixels beside and below the map
const MIN_LABEL_SIZE = 8;
const canvas = getElement("heatmap");
let heatmap = null; // { map, groups, labels, image }; a group is the position range of one row and one column
let selectedRow = -1;

function computeLayout() {
  const mapSize = Math.max(1, Math.min(canvas.clientWidth, canvas.clientHeight) - LABEL_MARGIN);
  const left = (canvas.clientWidth - mapSize + LABEL_MARGIN) / 2;
  return { mapSize, left, cellSize: mapSize / heatmap.groups.length };
}

/** Returns [index, label] pairs: every token if the labels fit, and otherwise up to 8 positions. */
function getTicks(cellSize) {
  if (cellSize >= MIN_LABEL_SIZE) return heatmap.groups.map((group, index) => [index, heatmap.labels[group.start]]);
  const step = Math.ceil(heatmap.groups.length / 8);
  return heatmap.groups.flatMap((group, index) => (index % step ? [] : [[index, String(group.start)]]));
}

function drawHeatmap() {
  if (!heatmap) return;
  const { mapSize, left, cellSize } = computeLayout();
  const style = getComputedStyle(canvas);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.imageSmoothingEnabled = cellSize * devicePixelRatio < 1; // otherwise downscaling drops whole rows
  context.drawImage(heatmap.image, left, 0, mapSize, mapSize);

  const font = `${cellSize < MIN_LABEL_SIZE ? 11 : Math.min(12, cellSize)}px ${style.fontFamily}`;
  Object.assign(context, { font, textAlign: "right", textBaseline: "middle", strokeStyle: style.outlineColor });
  for (const [index, label] of getTicks(cellSize)) {
    const text = label.length > 10 ? `${[...label].slice(0, 9).join("")}…` : label;
    const center = (index + 0.5) * cellSize;
    context.fillStyle = style.color;
    context.save();
    context.translate(left + center, mapSize + 6);
    context.rotate(-Math.PI / 2);
    context.fillText(text, 0, 0, LABEL_MARGIN - 6);
    context.restore();
    if (index === selectedRow) context.fillStyle = style.outlineColor;
    context.fillText(text, left - 6, Math.max(center, 5), LABEL_MARGIN - 6);
  }
  if (selectedRow >= 0) context.strokeRect(left + 0.5, selectedRow * cellSize, mapSize - 1, cellSize);
}

/** Calls `onHover(rowGroup, columnGroup, weight)` for the cell under the pointer. */
export function setUpHeatmap(onHover) {
  drawWeights(getElement("color-scale"), [Array.from({ length: 128 }, (_, step) => step / 127)], false);
  new ResizeObserver(drawHeatmap).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = drawHeatmap;
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
    if (!heatmap) return;
    const { left, cellSize } = computeLayout();
    const [row, col] = [Math.floor(offsetY / cellSize), Math.floor((offsetX - left) / cellSize)];
    if (heatmap.groups[row] && heatmap.groups[col]) {
      onHover(heatmap.groups[row], heatmap.groups[col], heatmap.map[row][col]);
    }
  };
}

export function showHeatmap(response, labels) {
  heatmap = { map: response.weights[0], groups: response.rows, labels };
  renderHeatmap();
}

export function renderHeatmap() {
  getElement("color-scale-max").textContent = getElement("boost").checked ? "row's peak" : "1";
  if (heatmap) heatmap.image = drawWeights(createElement("canvas"), heatmap.map, getElement("boost").checked);
  drawHeatmap();
}

export function outlineRow(position) {
  selectedRow = heatmap.groups.findIndex((group) => position < group.stop);
  drawHeatmap();
}
