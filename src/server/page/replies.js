// The replies that this tab is receiving. Each belongs to its conversation, whichever is on show.

import { chat, PATIENCE_MS, Refused } from "./api.js";
import { branch, newMessage } from "./conversation.js";
import { describe } from "./dom.js";
import { chosenModel, refreshModels } from "./models.js";
import { countOmitted, forgottenIn, remembered, requestMessages } from "./request.js";
import { requestFields } from "./settings.js";
import * as store from "./store.js";

/** @import { Chunk } from "./api.js" */
/** @import { Message } from "./conversation.js" */

/** @typedef {{message: Message, status: string, isSilent: boolean, abort: AbortController}} Reply */

/** By the id of the conversation. @type {Map<string, Reply>} */
const replies = new Map();

/** @param {string} id */
export function replyIn(id) {
  return replies.get(id);
}

/** @param {string} id @param {string} parent @param {number} [forget] How many of the first messages to leave out. */
export async function startReply(id, parent, forget) {
  if (replies.has(id)) return;
  const history = branch(store.get(id), parent);
  const forgotten = forget ?? forgottenIn(history);
  const message = newMessage(store.get(id), parent, { role: "assistant", content: "" });
  if (forgotten) message.forgotten = forgotten;
  const shown = remembered(history, forgotten);
  // Without a list of models, it is for the server to refuse a file.
  const capabilities = chosenModel()?.meta.capabilities ?? ["vision", "audio"];
  const omitted = countOmitted(shown, capabilities);
  if (omitted) message.omitted = omitted;
  const reply = { message, status: "", isSilent: false, abort: new AbortController() };
  const { signal } = reply.abort;
  replies.set(id, reply);
  store.append(id, message);

  let watchdog = 0;
  const setSilent = (/** @type {boolean} */ isSilent) => {
    if (reply.isSilent === isSilent || signal.aborted) return;
    reply.isSilent = isSilent;
    store.updateMessage(id, message, true);
  };
  const watch = () => {
    setSilent(false);
    clearTimeout(watchdog);
    watchdog = setTimeout(setSilent, PATIENCE_MS, true);
  };
  const fields = { ...requestFields(), model: chosenModel()?.id };
  try {
    watch();
    const messages = await requestMessages(shown, capabilities);
    for await (const chunk of chat({ ...fields, messages }, signal, watch)) {
      if (signal.aborted) break;
      absorb(reply, chunk);
      store.updateMessage(id, message, true);
      // The conversation was deleted, and that can no longer be undone.
      if (store.get(id).fields.title === undefined) stopReply(id);
    }
  } catch (error) {
    if (!signal.aborted) recordFailure(message, error);
  }
  clearTimeout(watchdog);
  // Only now is the context certain, since the model may have been loaded for this reply.
  const models = refreshModels();
  if (signal.aborted) return;
  if (message.finish === "length") {
    const context = (await models).find((it) => it.id === message.model)?.meta.n_ctx;
    if (context && (message.promptTokens ?? 0) + (message.tokens ?? 0) >= context)
      message.isContextFull = true;
  }
  if (!signal.aborted) finish(id, message);
}

/** @param {Reply} reply @param {Chunk} chunk */
function absorb(reply, { model, choices: [choice], usage, timings, prompt_progress: progress }) {
  const { message } = reply;
  const isReading = progress && progress.processed < progress.total;
  reply.status = isReading
    ? `Reading the prompt: ${Math.floor((100 * progress.processed) / progress.total)}%`
    : "";
  if (model) message.model = model;
  message.content += choice?.delta.content ?? "";
  if (choice?.delta.reasoning_content)
    message.reasoning = (message.reasoning ?? "") + choice.delta.reasoning_content;
  if (choice?.finish_reason) message.finish = choice.finish_reason;
  if (timings)
    [message.tokens, message.tokensPerSecond] = [timings.predicted_n, timings.predicted_per_second];
  message.promptTokens = usage?.prompt_tokens ?? progress?.total ?? message.promptTokens;
}

/** @param {Message} message @param {unknown} error */
function recordFailure(message, error) {
  message.error = describe(error);
  if (!(error instanceof Refused)) return;
  if (error.status === 401) message.error = "The API key is missing or wrong. Give it in Settings.";
  if (error.status === 413 || (error.status === 400 && /\bfile\b/.test(error.message)))
    message.isFileRefused = true;
  if (error.code !== "context_length_exceeded") return;
  // The server's remedy is a flag, which is of no use here.
  const [, tokens, context] =
    error.message.match(/(\d+) tokens, and the context holds (\d+)/) ?? [];
  const format = (/** @type {string=} */ count) => Number(count).toLocaleString();
  message.isContextFull = true;
  if (tokens) message.promptTokens = Number(tokens);
  message.error = tokens
    ? `With this message the chat has ${format(tokens)} tokens, and the model's context holds ${format(context)}.`
    : "With this message the chat is longer than the model's context.";
}

/** @param {string} id @param {Message} message */
function finish(id, message) {
  replies.delete(id);
  store.updateMessage(id, message, false);
}

/** @param {string} id */
export function stopReply(id) {
  const reply = replies.get(id);
  if (!reply) return;
  reply.message.finish ??= "stopped";
  reply.abort.abort();
  finish(id, reply.message);
}

addEventListener("pagehide", () => {
  for (const id of replies.keys()) stopReply(id);
});
