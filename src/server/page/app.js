// Ties the page together: which conversation is open, and what the user can do to it.

import { migrate } from "./archive.js";
import { setUpComposer, showComposer } from "./composer.js";
import { branch, latestLeaf, newId, newMessage } from "./conversation.js";
import { focusMainField, keepingFocus, onClick } from "./dom.js";
import { openLibrary, setUpLibrary, showLibrary } from "./library.js";
import { retryMarkdown } from "./markdown.js";
import { showMeter } from "./meter.js";
import { allModels, chosenModel, refreshModels, setUpModels } from "./models.js";
import { toast } from "./notices.js";
import { replyIn, startReply, stopReply } from "./replies.js";
import { halfway } from "./request.js";
import { setUpSettings } from "./settings.js";
import { focusSearch, setUpSidebar, showSidebar, shutDrawer } from "./sidebar.js";
import * as store from "./store.js";
import { scrollToEnd, showThread, viewOf } from "./thread.js";

/** @import { Attachment } from "./conversation.js" */
/** @import { Actions } from "./message.js" */

let current = store.get(store.NEW);
let isDrawQueued = false;

/** @type {Actions} */
const actions = {
  startEdit(id) {
    const text = current.drafts[`edit:${id}`] ?? current.messages[id]?.content ?? "";
    actions.changeEdit(id, text);
    draw();
    viewOf(current, id)?.field.focus();
  },
  changeEdit: (id, text) => store.setDrafts(current.id, { [`edit:${id}`]: text }),
  cancelEdit(id) {
    const [conversation, text] = [current.id, current.drafts[`edit:${id}`]];
    const setEdit = (/** @type {string=} */ to) =>
      store.setDrafts(conversation, { [`edit:${id}`]: to });
    if (text !== current.messages[id]?.content)
      toast("The edit was discarded.", () => setEdit(text));
    setEdit(undefined);
    draw();
    viewOf(current, id)?.again.focus();
  },
  sendEdit(id) {
    const [message, text = ""] = [current.messages[id], current.drafts[`edit:${id}`]];
    if (!message || replyIn(current.id) || !(text.trim() || message.attachments)) return;
    store.setDrafts(current.id, { [`edit:${id}`]: undefined });
    send(message.parent, text, message.attachments ?? []);
  },
  retry: ({ parent, forgotten }) => startReply(current.id, parent, forgotten),
  forget: ({ parent, forgotten = 0 }) =>
    startReply(current.id, parent, halfway(branch(current, parent), forgotten)),
  follow(message, step) {
    store.setFields(current.id, { leaf: latestLeaf(current, message) });
    draw();
    viewOf(current, message.id)?.[step].focus();
  },
  startNew,
};

function draw() {
  isDrawQueued = false;
  // It was deleted, here or in another tab.
  if (current.id !== store.NEW && !store.exists(current)) {
    const { id } = current;
    if (store.isDeletedElsewhere(current))
      toast("Another tab deleted the conversation.", () => store.setFields(id, { deleted: 0 }));
    history.replaceState(null, "", location.pathname);
    current = store.get(store.NEW);
  }
  keepingFocus(() => {
    showThread(current, actions);
    showComposer(current);
    showSidebar(current.id);
    showMeter(current);
  });
  const { title } = current.fields;
  document.title = title ? `${title} · Kiln` : "Kiln";
}

/** Draws once for all the changes of a task. */
function queueDraw() {
  if (!isDrawQueued) queueMicrotask(() => isDrawQueued && draw());
  isDrawQueued = true;
}

/** Opens the conversation that the address names, or a new one. */
async function open() {
  const { hash } = location;
  const conversation = await store.load(hash.slice(1) || store.NEW);
  if (hash !== location.hash) return;
  current = conversation;
  draw();
  scrollToEnd();
}

function startNew() {
  if (location.hash) history.pushState(null, "", location.pathname);
  current = store.get(store.NEW);
  draw();
  shutDrawer();
  focusMainField();
}

/** @param {string} parent @param {string} content @param {Attachment[]} attachments */
function send(parent, content, attachments) {
  if (current.id === store.NEW) {
    current = store.get(newId());
    history.replaceState(null, "", `#${current.id}`);
  }
  const message = newMessage(current, parent, { role: "user", content });
  if (attachments.length > 0) message.attachments = attachments;
  store.append(current.id, message);
  startReply(current.id, message.id);
  scrollToEnd();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]")) return;
  const command = (event.ctrlKey || event.metaKey) && event.key.toLowerCase();
  if (event.key === "Escape") {
    // In the search box, Esc clears the search.
    if (!shutDrawer() && !(event.target instanceof HTMLInputElement)) stopReply(current.id);
  } else if (command === "k" || (command === "o" && event.shiftKey)) {
    event.preventDefault();
    if (command === "k") focusSearch();
    else startNew();
  }
}

setUpSettings(refreshModels);
await store.open(queueDraw);
await migrate();
for (const { id, title, left } of store.undoable())
  toast(`“${title}” was deleted.`, () => store.setFields(id, { deleted: 0 }), left);
await Promise.all([store.load(store.NEW), open()]);

setUpModels(() => {
  queueDraw();
  showLibrary();
  retryMarkdown();
});
setUpComposer((text, files) => {
  if (allModels() && !chosenModel()) return void openLibrary();
  store.setDrafts(current.id, { text: undefined, files: undefined });
  send(current.fields.leaf ?? "", text, files);
});
setUpSidebar(queueDraw);
setUpLibrary();
addEventListener("keydown", onKey);
addEventListener("hashchange", open);
// A page that comes back from the browser's cache has missed what other tabs did.
addEventListener("pageshow", (event) => event.persisted && location.reload());
onClick("new", startNew);
// Until now, anything typed would have had no conversation to go to.
document.body.inert = false;
focusMainField();
refreshModels();
