// The input form: a prompt or a chat.

import { getElement } from "./dom.js";

const form = getElement("input-form");
const isChat = () => form.elements.mode.value === "chat";

function addMessage(role, content) {
  const message = getElement("message-template").content.firstElementChild.cloneNode(true);
  message.querySelector("select").value = role;
  message.querySelector("textarea").value = content;
  message.querySelector("button").onclick = () => message.remove();
  getElement("messages").append(message);
  return message.querySelector("textarea");
}

const readMessages = () =>
  [...getElement("messages").children].map((message) => ({
    role: message.querySelector("select").value,
    content: message.querySelector("textarea").value,
  }));

function showMode() {
  getElement("prompt").hidden = isChat();
  getElement("chat").hidden = !isChat();
}

/** Calls `onRun(input, maxTokens)`. `getOutputText(input)` returns the displayed output if it belongs to `input`. */
export function setUpInputForm({ onRun, getOutputText }) {
  addMessage("user", "Mara keeps bees and Tomas keeps goats. Who has honey to sell?");
  showMode();
  form.onchange = showMode;
  form.onsubmit = (event) => {
    event.preventDefault();
    const input = isChat() ? { messages: readMessages() } : { prompt: getElement("prompt").value };
    onRun(input, getElement("max-tokens").valueAsNumber);
  };
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) getElement("run").click();
  };
  getElement("add-turn").onclick = () => {
    const messages = readMessages();
    if (messages.at(-1)?.role === "user") addMessage("assistant", getOutputText({ messages }));
    addMessage("user", "").focus();
  };
}

export function enableInputForm(info) {
  getElement("run").disabled = false;
  if (info.architecture === "encoder") Object.assign(getElement("max-tokens"), { value: 0, disabled: true });
  getElement("chat-mode").disabled = !info.chat;
  getElement("chat-mode").parentElement.title = info.chat ? "" : "This model has no chat template.";
}
