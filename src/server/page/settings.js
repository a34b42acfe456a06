// The settings dialog. What is stored is the text of each field, under the field's name.

import { byId, onClick, toast } from "./dom.js";

const KEY = "kiln.settings.1";
const dialog = byId("settings", HTMLDialogElement);
const form = byId("settings-form", HTMLFormElement);
const samplers = [...byId("samplers", HTMLElement).querySelectorAll("input")];

/** @returns {Record<string, string | undefined>} */
export function settings() {
  try {
    return { ...JSON.parse(localStorage.getItem(KEY) ?? "{}") };
  } catch {
    return {};
  }
}

/** @param {object} changes */
export function changeSettings(changes) {
  try {
    localStorage.setItem(KEY, JSON.stringify({ ...settings(), ...changes }));
  } catch {
    toast("The settings were not saved: the browser's storage is full.");
  }
  document.documentElement.dataset.theme = settings().theme ?? "";
}

/** The fields of a chat request that the user has set. */
export function requestFields() {
  const chosen = settings();
  const numbers = samplers
    .filter(({ name }) => chosen[name])
    .map(({ name }) => [name, Number(chosen[name])]);
  const template = chosen.reasoning ? { enable_thinking: chosen.reasoning === "on" } : {};
  return { ...Object.fromEntries(numbers), chat_template_kwargs: template };
}

/** @param {Record<string, unknown>} defaults The server's, which the empty fields then show. */
export function showDefaults(defaults) {
  for (const field of samplers) {
    const value = defaults[field.name];
    if (typeof value === "number" && value >= 0)
      field.placeholder = String(Number(value.toPrecision(4)));
  }
}

/** @param {string} [focus] The name of a field. */
export function openSettings(focus) {
  if (dialog.open) return;
  const chosen = settings();
  dialog.showModal();
  for (const field of /** @type {NodeListOf<HTMLInputElement>} */ (
    form.querySelectorAll("[name]")
  )) {
    field.value = chosen[field.name] ?? "";
    if (field.name === (focus ?? "system")) field.focus();
  }
}

/** @param {() => void} onSave */
export function setUpSettings(onSave) {
  document.documentElement.dataset.theme = settings().theme ?? "";
  onClick("open-settings", () => openSettings());
  onClick("close-settings", () => dialog.close());
  form.addEventListener("submit", () => {
    changeSettings(Object.fromEntries(new FormData(form)));
    onSave();
  });
}
