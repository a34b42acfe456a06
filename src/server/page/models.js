// The choice of model, and how much of its context a conversation uses.

import { chatModels, modelDefaults, Refused } from "./api.js";
import { byId, element } from "./dom.js";
import { changeSettings, openSettings, settings, showDefaults } from "./settings.js";

const choice = byId("model", HTMLSelectElement);
const status = byId("status", HTMLElement);
const RETRY_MS = 1500;
let [used, context, retry] = [0, 0, 0];

choice.addEventListener("change", () => {
  changeSettings({ model: choice.value });
  describeModel();
});

export function chosenModel() {
  return choice.value;
}

/** Keeps asking until the server is ready. */
export async function listModels() {
  clearTimeout(retry);
  try {
    const names = await chatModels();
    choice.replaceChildren(
      ...names.map((name) =>
        element("option", { value: name, selected: name === settings().model }, [name]),
      ),
    );
    status.textContent = names.length > 0 ? "" : "No model here can chat. Get one with kiln pull.";
    await describeModel();
  } catch (error) {
    const code = error instanceof Refused ? error.status : 0;
    if (code === 401) {
      status.textContent = settings().key
        ? "The API key is wrong."
        : "This server needs an API key.";
      openSettings("key");
    } else {
      status.textContent = code === 503 ? "Loading the model…" : "The server cannot be reached.";
      retry = setTimeout(listModels, RETRY_MS);
    }
  }
  choice.hidden = choice.length === 0;
}

export async function describeModel() {
  const defaults = choice.value
    ? await modelDefaults(choice.value).catch(() => undefined)
    : undefined;
  context = defaults?.n_ctx ?? 0;
  showDefaults(defaults?.params ?? {});
  showContextUse(used);
}

/** @param {number} tokens */
export function showContextUse(tokens) {
  used = tokens;
  byId("context", HTMLElement).hidden = !used || !context;
  Object.assign(byId("context-bar", HTMLProgressElement), { max: context || 1, value: used });
  byId("context-text", HTMLElement).textContent =
    `${used.toLocaleString()} of ${context.toLocaleString()} tokens`;
}
