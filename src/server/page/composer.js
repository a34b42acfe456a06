// The field for the next message. It shows the open conversation's draft, which is in the store.

import { mismatch, readAttachment, showAttachment } from "./attachments.js";
import { byId, describe, ignoreDoubleClicks, isSubmit, isTouchScreen, onClick } from "./dom.js";
import { chosenModel } from "./models.js";
import { warn } from "./notices.js";
import { replyIn, stopReply } from "./replies.js";
import * as store from "./store.js";

/** @import { Attachment, Conversation } from "./conversation.js" */

const form = byId("composer", HTMLFormElement);
const field = byId("prompt", HTMLTextAreaElement);
const sendButton = byId("send", HTMLButtonElement);
const stopButton = byId("stop", HTMLButtonElement);
const picker = byId("picker", HTMLInputElement);
const MAX_FILES = 32;

let conversation = store.get(store.NEW);
let shownFiles = "";

const capabilities = () => chosenModel()?.meta.capabilities ?? [];

/** @param {Conversation} open */
export function showComposer(open) {
  conversation = open;
  const { id, drafts } = open;
  const { text = "", files = [] } = drafts;
  if (field.value !== text) {
    field.value = text;
    fitField();
  }
  const signature = JSON.stringify([id, files.map(({ name, blob }) => [name, blob.size])]);
  if (signature !== shownFiles) {
    shownFiles = signature;
    const remove = (/** @type {number} */ at) =>
      store.setDrafts(id, { files: open.drafts.files?.toSpliced(at, 1) });
    const items = files.map((file, at) => showAttachment(file, () => remove(at)));
    byId("files", HTMLElement).replaceChildren(...items);
  }
  sendButton.hidden = replyIn(id) !== undefined;
  stopButton.hidden = !sendButton.hidden;
  sendButton.disabled = !text.trim() && files.length === 0;
}

function fitField() {
  // The form keeps its height meanwhile, or the thread above would be scrolled.
  form.style.minHeight = `${form.offsetHeight}px`;
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
  form.style.minHeight = "";
}

/** @param {File[]} files */
async function attach(files) {
  const [target, faults] = [conversation, /** @type {string[]} */ ([])];
  for (const file of files) {
    try {
      const attachment = await readAttachment(file, capabilities());
      const held = target.drafts.files ?? [];
      if (held.length >= MAX_FILES) throw new Error(`a message takes ${MAX_FILES} files`);
      store.setDrafts(target.id, { files: [...held, attachment] });
    } catch (error) {
      faults.push(`Cannot attach ${file.name}: ${describe(error)}.`);
    }
  }
  warn("attachments", faults.join(" "), true);
}

/** @param {(text: string, files: Attachment[]) => void} send Has to remove the draft. */
export function setUpComposer(send) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const { text = "", files = [] } = conversation.drafts;
    if (replyIn(conversation.id) || (!text.trim() && files.length === 0)) return;
    // The model may have been changed since the files were attached.
    const faults = files.flatMap(({ name, kind }) => {
      const fault = mismatch(kind, capabilities());
      return fault ? [`Cannot send ${name}: ${fault}.`] : [];
    });
    warn("attachments", faults.join(" "), true);
    if (faults.length === 0) send(text, files);
  });
  field.addEventListener("input", () => {
    store.setDrafts(conversation.id, { text: field.value || undefined });
    fitField();
  });
  field.addEventListener("keydown", (event) => {
    // A touch keyboard has no Shift+Enter, so there Enter makes a new line.
    if (!isSubmit(event) || isTouchScreen()) return;
    event.preventDefault();
    form.requestSubmit();
  });
  ignoreDoubleClicks(sendButton, stopButton);
  onClick("stop", () => stopReply(conversation.id));
  addEventListener("resize", fitField);
  acceptFiles();
}

function acceptFiles() {
  onClick("attach", () => picker.click());
  picker.addEventListener("change", () => {
    attach([...(picker.files ?? [])]);
    picker.value = "";
  });
  field.addEventListener("paste", (event) => {
    const { files = [], types = [] } = event.clipboardData ?? {};
    // An office program copies a picture of its text as well, and then the text is what is meant.
    const isRichText = types.includes("text/plain") && types.includes("text/html");
    if (files.length === 0 || isRichText) return;
    event.preventDefault();
    attach([...files]);
  });
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}
