// The page's state: the open conversation, and the reply that is being written to it.

import { chat, Refused } from "./api.js";
import { append, branch, follow, newConversation } from "./conversation.js";
import { byId, describe, isSubmit, onClick, toast } from "./dom.js";
import { chosenModel, describeModel, listModels, showContextUse } from "./models.js";
import { openSettings, requestFields, settings, setUpSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import * as store from "./store.js";
import { scrollToEnd, showThread, showWriting } from "./thread.js";

/** @import { Chunk } from "./api.js" */
/** @import { Conversation } from "./conversation.js" */
/** @import { Actions, Writing } from "./thread.js" */

const composer = byId("composer", HTMLFormElement);
const field = byId("prompt", HTMLTextAreaElement);
const sendButton = byId("send", HTMLButtonElement);
const sidebar = new Sidebar({
  current: () => current,
  save,
  leave: (id) => id === current.id && startNew(),
});

let current = newConversation();
/** @type {(Writing & {abort: AbortController}) | undefined} */
let writing;

/** @type {Actions} */
const actions = {
  edit: ({ parent }, content) => send(parent, content),
  retry: ({ parent }) => reply(parent),
  follow(message) {
    follow(current, message);
    save(current);
    show();
  },
};

/** @param {Conversation} conversation */
function save(conversation) {
  try {
    store.save(conversation);
  } catch (error) {
    toast(`The conversation was not saved: ${describe(error)}.`);
  }
  sidebar.show();
}

function show() {
  showThread(current, actions, writing);
  const last = branch(current).findLast((message) => message.promptTokens);
  showContextUse((last?.promptTokens ?? 0) + (last?.tokens ?? 0));
  sendButton.hidden = writing !== undefined;
  byId("stop", HTMLElement).hidden = !writing;
  document.title = current.title ? `${current.title} · Kiln` : "Kiln";
}

/** Opens the conversation that the address names, or a new one. */
function open() {
  stop();
  current = store.load(location.hash.slice(1)) ?? newConversation();
  show();
  sidebar.show();
  scrollToEnd();
}

function startNew() {
  history.pushState(null, "", location.pathname);
  open();
  sidebar.shutDrawer();
  field.focus();
}

/** @param {number} parent @param {string} content */
function send(parent, content) {
  append(current, { parent, role: "user", content });
  history.replaceState(null, "", `#${current.id}`);
  reply(current.leaf);
}

/** The conversation up to its leaf, as the model should see it. */
function requestMessages() {
  const { system } = settings();
  const said = branch(current).filter(({ content }) => content);
  const messages = said.map(({ role, content, reasoning }) => ({
    role,
    content,
    reasoning_content: reasoning,
  }));
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}

/** @param {number} parent */
async function reply(parent) {
  const model = chosenModel();
  /** @type {NonNullable<typeof writing>} */
  const mine = {
    message: { parent, role: "assistant", content: "", model },
    status: "",
    abort: new AbortController(),
  };
  append(current, mine.message);
  writing = mine;
  save(current);
  show();
  scrollToEnd();
  let isDrawn = true;
  try {
    for await (const chunk of chat(
      { ...requestFields(), model, messages: requestMessages() },
      mine.abort.signal,
    )) {
      if (writing !== mine) return;
      absorb(mine, chunk);
      if (!isDrawn) continue;
      isDrawn = false;
      requestAnimationFrame(() => {
        isDrawn = true;
        if (writing === mine) showWriting(mine);
      });
    }
  } catch (error) {
    if (writing !== mine) return;
    mine.message.error = describe(error);
    if (error instanceof Refused && error.status === 401) openSettings("key");
  }
  finish();
  describeModel();
}

/** @param {Writing} into @param {Chunk} chunk */
function absorb(into, { choices: [choice], usage, timings, prompt_progress: progress }) {
  const { message } = into;
  const isReading = progress && progress.processed < progress.total;
  into.status = isReading
    ? `Reading the prompt: ${Math.floor((100 * progress.processed) / progress.total)}%`
    : "";
  message.content += choice?.delta.content ?? "";
  if (choice?.delta.reasoning_content)
    message.reasoning = (message.reasoning ?? "") + choice.delta.reasoning_content;
  if (choice?.finish_reason) message.finish = choice.finish_reason;
  if (timings)
    [message.tokens, message.tokensPerSecond] = [timings.predicted_n, timings.predicted_per_second];
  message.promptTokens = usage?.prompt_tokens ?? progress?.total ?? message.promptTokens;
}

function finish() {
  writing = undefined;
  save(current);
  show();
}

function stop() {
  if (!writing) return;
  writing.message.finish ??= "stopped";
  writing.abort.abort();
  finish();
}

function fitField() {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
  sendButton.disabled = !field.value.trim();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (writing || !field.value.trim()) return;
  send(current.leaf, field.value);
  field.value = "";
  fitField();
});
field.addEventListener("input", fitField);
field.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter makes a new line.
  if (!isSubmit(event) || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  composer.requestSubmit();
});
addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]")) return;
  const command = (event.ctrlKey || event.metaKey) && event.key.toLowerCase();
  if (event.key === "Escape") {
    stop();
    sidebar.shutDrawer();
  } else if (command === "k" || (command === "o" && event.shiftKey)) {
    event.preventDefault();
    if (command === "k") sidebar.focusSearch();
    else startNew();
  }
});
addEventListener("storage", () => {
  // Another tab wrote. Take its messages, or the next save here would drop them.
  const stored = writing ? undefined : store.load(current.id);
  if (stored && JSON.stringify(stored) !== JSON.stringify(current)) open();
  else sidebar.show();
});
addEventListener("hashchange", open);
addEventListener("pagehide", stop);
onClick("new", startNew);
onClick("stop", () => {
  stop();
  field.focus();
});

setUpSettings(listModels);
open();
fitField();
field.focus();
listModels();
