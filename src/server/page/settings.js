// The settings dialog. Each field's text is stored under the field's name as soon as it changes, so
// no way of closing the dialog discards anything.

import { byId, onClick, setText } from "./dom.js";
import { warn } from "./notices.js";

const KEY = "kiln.settings.1";
const dialog = byId("settings", HTMLDialogElement);
const form = byId("settings-form", HTMLFormElement);
const keyField = byId("key", HTMLInputElement);
const keyFault = byId("key-fault", HTMLElement);
const samplers = [...byId("samplers", HTMLElement).querySelectorAll("input")];
const fields = /** @type {NodeListOf<HTMLInputElement>} */ (form.querySelectorAll("[name]"));
/** The changes that the storage refused. */
let unsaved = {};

/** @returns {Record<string, string | undefined>} */
export function settings() {
  try {
    return { ...JSON.parse(localStorage.getItem(KEY) ?? "{}"), ...unsaved };
  } catch {
    return unsaved;
  }
}

/** @param {Record<string, string>} changes */
export function changeSettings(changes) {
  unsaved = { ...unsaved, ...changes };
  try {
    localStorage.setItem(KEY, JSON.stringify(settings()));
    unsaved = {};
    warn("settings", "");
  } catch {
    warn("settings", "The settings hold only in this tab: the browser does not store them.", true);
  }
  showTheme();
}

function showTheme() {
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
    const isKnown = typeof value === "number" && value >= 0;
    field.placeholder = isKnown
      ? String(Number(value.toPrecision(4)))
      : (field.dataset.unset ?? "");
  }
}

function fillFields() {
  const chosen = settings();
  for (const field of fields) field.value = chosen[field.name] ?? "";
}

function openSettings() {
  if (dialog.open) return;
  fillFields();
  dialog.showModal();
}

/** A new fault opens the dialog at the key. @param {string} fault Empty if the key is accepted. */
export function showKeyFault(fault) {
  const isNew = fault && fault !== keyFault.textContent;
  setText(keyFault, fault);
  keyField.ariaInvalid = String(Boolean(fault));
  if (!isNew) return;
  openSettings();
  keyField.focus();
  dialog.scrollTop = dialog.scrollHeight;
}

/** @param {() => Promise<unknown>} checkKey Ends with a call of `showKeyFault`, if the server answers. */
export function setUpSettings(checkKey) {
  let hasNewKey = false;
  showTheme();
  addEventListener("storage", showTheme);
  onClick("open-settings", openSettings);
  onClick("close-settings", () => dialog.close());
  onClick("reset-settings", () => {
    changeSettings({
      ...Object.fromEntries(samplers.map(({ name }) => [name, ""])),
      reasoning: "",
    });
    fillFields();
  });
  for (const field of fields) {
    field.addEventListener("input", () => {
      changeSettings({ [field.name]: field.value });
      hasNewKey ||= field === keyField;
    });
  }
  form.addEventListener("submit", async (event) => {
    if (!hasNewKey) return;
    event.preventDefault();
    hasNewKey = false;
    showKeyFault("");
    await checkKey();
    if (!keyFault.textContent) dialog.close();
  });
  dialog.addEventListener("close", () => {
    if (hasNewKey) checkKey();
    hasNewKey = false;
  });
}
