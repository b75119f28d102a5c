// The statistics of a head, each a mean over its rows.

import { createElement, getElement } from "./dom.js";

export const STAT_DESCRIPTIONS = {
  induction: "Weight on the token after an earlier copy of this one: heads that continue a repeat.",
  duplicate: "Weight on earlier copies of the same token.",
  previous: "Weight on the token just before.",
  self: "Weight on the token itself.",
  first: "Weight on the first token, where idle heads rest.",
  max: "The largest weight in a row.",
  entropy: "How widely the weight is spread, in nats.",
  distance: "How far back the head looks, in tokens.",
};

export const formatStat = (value) => (value === null ? "–" : value.toFixed(value < 10 ? 2 : 0));

export function showStats(stats) {
  const createEntry = ([name, title]) =>
    createElement("div", { title }, createElement("dt", {}, name), createElement("dd", {}, formatStat(stats[name])));
  getElement("stats").replaceChildren(...Object.entries(STAT_DESCRIPTIONS).map(createEntry));
}
