// The page's state, and the requests that each user action sends.

import {
  AuthenticationError, formatCurlCommand, getApiKey, getAttention, getInfo, setApiKey, streamGeneration,
} from "./api.js";
import { getElement } from "./dom.js";
import { drawThumbnails, getDefaultHead, getHeadStats, setUpGrid, showGrid, updateHeadStates } from "./grid.js";
import { renderHeatmap, setUpHeatmap, showHeatmap } from "./heatmap.js";
import { enableInputForm, setUpInputForm } from "./input_form.js";
import { showAblatedHeads, showOutput } from "./output.js";
import { STAT_DESCRIPTIONS, showStats } from "./stats.js";
import { selectCell, selectToken, setTopColumns, setUpTokens, showTokens } from "./tokens.js";

// The server reduces the maps, so response sizes and drawing time barely grow with the token count.
const THUMBNAIL_SIZE = 24;
const HEATMAP_SIZE = 256;
const TOP_COLUMN_COUNT = 32;

let info;
let lastRun; // { input, maxTokens, text, baseline }
let analysis; // { request, labels } of the displayed maps; `labels` is set from the first head's response
let selectedHead; // such as "4.3"
let ablate = [];
let runController = new AbortController();
let headController = new AbortController();

const isEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const addAblation = (body) => (ablate.length ? { ...body, ablate } : body);
const getBaselineRequest = () => ({ ...lastRun.input, max_tokens: lastRun.maxTokens });
const getGroupingFields = (size) => ({ group_rows: size, group_cols: size });

function showError(error) {
  if (error?.name === "AbortError") return;
  getElement("error").textContent = error?.message ?? "";
  getElement("error").hidden = !error;
  if (error instanceof AuthenticationError) {
    getElement("key-form").hidden = false;
    getElement("key").focus();
  }
}

function setBusy(busy, status) {
  getElement("stop").hidden = !busy;
  getElement("status").textContent = status;
  document.body.ariaBusy = busy;
  for (const id of ["head-overview", "head-detail"]) getElement(id).inert = !analysis;
}

async function generateOutput(request, signal, onText = () => {}) {
  const output = { text: "", ids: [] };
  if (!request.max_tokens) return output;
  for await (const event of streamGeneration(request, signal)) {
    output.text += event.text;
    output.ids.push(...event.token_ids);
    onText(output.text);
  }
  return output;
}

/** Streams the output and returns its token IDs. With ablated heads, it is compared with the baseline. */
async function streamOutput(signal) {
  const showText = (text) => showOutput((lastRun.text = text), ablate.length ? lastRun.baseline : undefined);
  showText("");
  if (ablate.length) lastRun.baseline ??= (await generateOutput(getBaselineRequest(), signal)).text;
  const { text, ids } = await generateOutput(addAblation(getBaselineRequest()), signal, showText);
  if (!ablate.length) lastRun.baseline = text;
  return ids;
}

async function runInput() {
  runController.abort();
  headController.abort();
  const { signal } = (runController = new AbortController());
  analysis = undefined;
  showError(null);
  showAblatedHeads(ablate, toggleAblation);
  getElement("curl-output").disabled = false;
  setBusy(true, "Generating…");
  try {
    const output = await streamOutput(signal);
    setBusy(true, "Reading attention…");
    const request = addAblation({ ...lastRun.input, ...(output.length && { output }) });
    const [mapResponse, statsResponse] = await Promise.all([
      getAttention({ ...request, ...getGroupingFields(THUMBNAIL_SIZE) }, signal),
      getAttention({ ...request, stats: Object.keys(STAT_DESCRIPTIONS) }, signal),
    ]);
    analysis = { request };
    showGrid(mapResponse, statsResponse, info.heads, (name) => selectHead(name).catch(showError));
    await selectHead(selectedHead ?? getDefaultHead()).catch(showError);
    signal.throwIfAborted();
    setBusy(false, `${statsResponse.tokens.length - output.length} tokens in, ${output.length} out`);
  } catch (error) {
    if (signal !== runController.signal) return; // a newer run replaced this one
    setBusy(false, signal.aborted ? "Stopped" : "");
    showError(error);
  }
}

async function selectHead(name) {
  headController.abort();
  const { signal } = (headController = new AbortController());
  const pruned = info.pruned.includes(name);
  selectedHead = name;
  updateHeadStates(name, [...ablate, ...info.pruned]);
  showStats(getHeadStats(name));
  getElement("head-name").textContent = `Head ${name}`;
  getElement("toggle-ablation").textContent =
    pruned ? "Pruned" : ablate.includes(name) ? "Switch on" : "Switch off";
  getElement("toggle-ablation").disabled = pruned;
  getElement("curl-head").disabled = false;
  getElement("head-detail").ariaBusy = true;
  const request = { ...analysis.request, heads: [name] };
  const [map, topColumns] = await Promise.all([
    getAttention({ ...request, ...getGroupingFields(HEATMAP_SIZE) }, signal),
    getAttention({ ...request, top_cols: TOP_COLUMN_COUNT }, signal),
  ]);
  analysis.labels ??= showTokens(map);
  showHeatmap(map, analysis.labels);
  setTopColumns(topColumns);
  getElement("head-detail").ariaBusy = false;
}

function toggleAblation(name) {
  ablate = ablate.includes(name) ? ablate.filter((other) => other !== name) : [...ablate, name];
  runInput();
}

async function copyCurl(route, body) {
  const command = formatCurlCommand(route, body);
  getElement("curl").textContent = command;
  getElement("curl-title").textContent = "Copy this command";
  getElement("curl-dialog").showModal();
  getSelection().selectAllChildren(getElement("curl"));
  // navigator.clipboard is undefined outside a secure context, such as on a remote host over HTTP.
  await navigator.clipboard?.writeText(command).then(() => (getElement("curl-title").textContent = "Copied"), () => {});
}

async function loadServerInfo() {
  info = await getInfo();
  getElement("model").textContent = `${info.model} · ${info.layers} layers × ${info.heads} heads · ${info.dtype}`;
  getElement("key-form").hidden = !getApiKey();
  if (info.architecture === "encoder-decoder") {
    throw new Error("The explorer does not support encoder-decoders. Request their maps from /attention: see /docs.");
  }
  enableInputForm(info);
  getElement("run").click();
}

setUpInputForm({
  onRun(input, maxTokens) {
    lastRun = { input, maxTokens };
    runInput();
  },
  getOutputText: (input) => (isEqual(input, lastRun?.input) ? lastRun.text : ""),
});
setUpGrid();
setUpHeatmap(selectCell);
setUpTokens();
getElement("stop").onclick = () => [runController, headController].forEach((controller) => controller.abort());
getElement("toggle-ablation").onclick = () => toggleAblation(selectedHead);
getElement("curl-output").onclick = () => copyCurl("generate", addAblation(getBaselineRequest()));
getElement("curl-head").onclick = () => copyCurl("attention", { ...analysis.request, heads: [selectedHead] });
getElement("boost").onchange = () => [drawThumbnails, renderHeatmap, selectToken].forEach((redraw) => redraw());
getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value.trim());
  loadServerInfo().catch(showError);
};
loadServerInfo().catch(showError);
