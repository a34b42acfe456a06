// How much of the model's context a conversation and its draft take.

import { branch } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { chosenModel } from "./models.js";
import { forgottenIn, remembered, wasTooLong } from "./request.js";

/** @import { Attachment, Conversation } from "./conversation.js" */

/** These stand in for what the server has not yet counted. */
const [BYTES_PER_TOKEN, TOKENS_PER_MEDIUM] = [4, 256];

/** @param {string} text @param {Attachment[]} attachments */
function estimate(text = "", attachments = []) {
  const ofFile = (/** @type {Attachment} */ { kind, blob }) =>
    kind === "text" ? blob.size / BYTES_PER_TOKEN : TOKENS_PER_MEDIUM;
  const ofText = new TextEncoder().encode(text).length / BYTES_PER_TOKEN;
  return Math.ceil(attachments.reduce((sum, file) => sum + ofFile(file), ofText));
}

/** @param {Conversation} conversation */
function usage(conversation) {
  const messages = branch(conversation);
  const draft = estimate(conversation.drafts.text, conversation.drafts.files);
  const last = messages.at(-1);
  if (!draft && wasTooLong(last)) return { counted: last?.promptTokens ?? 0, estimated: 0 };
  const at = messages.findLastIndex((message) => message.promptTokens && !wasTooLong(message));
  const later = remembered(messages, Math.max(at + 1, forgottenIn(messages)));
  const { promptTokens = 0, tokens = 0, isContextFull } = messages[at] ?? {};
  return {
    // The token at which a full context ends a reply is never put into it.
    counted: promptTokens + tokens - (isContextFull ? 1 : 0),
    estimated: later.reduce((sum, it) => sum + estimate(it.content, it.attachments), draft),
  };
}

/** @param {Conversation} conversation */
export function showMeter(conversation) {
  const { counted, estimated } = usage(conversation);
  const [used, context] = [counted + estimated, chosenModel()?.meta.n_ctx];
  const limit = context ? ` of ${context.toLocaleString()}` : "";
  const text = `${estimated ? "About " : ""}${used.toLocaleString()}${limit} tokens`;
  setText(byId("context-text", HTMLElement), text);
  const bar = byId("context-bar", HTMLProgressElement);
  Object.assign(bar, { max: context || 1, value: context ? used : 0 });
  byId("context", HTMLElement).classList.toggle("full", used >= (context || Infinity));
}
