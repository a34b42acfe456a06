// The server's models, and the choice among those that can chat.

import * as api from "./api.js";
import { byId, describe, element } from "./dom.js";
import { warn } from "./notices.js";
import { changeSettings, settings, showDefaults, showKeyFault } from "./settings.js";

const choice = byId("model", HTMLSelectElement);
const RETRY_MS = 1500;
/** It is `undefined` until the server has answered. @type {api.Model[] | undefined} */
let models;
let [retry, latest] = [0, 0];
let onChange = () => {};

/** @param {() => void} listener */
export function setUpModels(listener) {
  onChange = listener;
  choice.addEventListener("change", () => chooseModel(choice.value));
  // The server may have been restarted with other models meanwhile.
  addEventListener("focus", () => models && refreshModels());
}

export function allModels() {
  return models;
}

/** @param {api.Model} model */
export function canChat(model) {
  return model.meta.capabilities.includes("completion");
}

export function chosenModel() {
  return models?.find(({ id }) => id === choice.value);
}

/** @param {string} name */
export function chooseModel(name) {
  changeSettings({ model: name });
  choice.value = name;
  onChange();
  showModelDefaults();
}

/** Keeps asking until the server is ready. Returns no models if it is not. */
export async function refreshModels() {
  clearTimeout(retry);
  const mine = ++latest;
  try {
    const listed = await api.models();
    if (mine === latest) showModels(listed);
    return listed;
  } catch (error) {
    if (mine === latest) showFailure(error);
    return [];
  }
}

/** @param {api.Model[]} listed */
function showModels(listed) {
  models = listed;
  const names = listed.filter(canChat).map(({ id }) => id);
  if (names.join("\n") !== Array.from(choice.options, ({ value }) => value).join("\n")) {
    const wanted = choice.value || settings().model;
    const option = (/** @type {string} */ name) =>
      element("option", { value: name, selected: name === wanted }, [name]);
    choice.replaceChildren(...names.map(option));
  }
  choice.hidden = names.length === 0;
  warn("server", "");
  showKeyFault("");
  onChange();
  showModelDefaults();
}

/** @param {unknown} error */
function showFailure(error) {
  const status = error instanceof api.Refused ? error.status : 0;
  if (status === 401) {
    const fault = settings().key ? "The API key is wrong." : "This server needs an API key.";
    warn("server", `${fault} Give it in Settings.`);
    showKeyFault(fault);
  } else {
    warn("server", status === 503 ? "The server is loading its model…" : describe(error));
    retry = setTimeout(refreshModels, RETRY_MS);
  }
}

async function showModelDefaults() {
  showDefaults(choice.value ? await api.modelDefaults(choice.value).catch(() => ({})) : {});
}
