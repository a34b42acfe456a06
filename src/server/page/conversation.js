// A conversation is a tree, so that an edit or a retry loses nothing. These types are also
// version 1 of the stored format: a field may be added, but never changed.

/**
 * @typedef {object} Message
 * @property {number} parent The index of an earlier message, or -1.
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {string} [finish] `stop`, `length`, or `stopped` by the user.
 * @property {string} [error]
 * @property {number} [promptTokens]
 * @property {number} [tokens]
 * @property {number} [tokensPerSecond]
 */

/**
 * @typedef {object} Conversation
 * @property {string} id
 * @property {string} title
 * @property {number} updated Milliseconds since 1970.
 * @property {Message[]} messages
 * @property {number} leaf The index of the last message on show, or -1.
 */

export function newId() {
  // `randomUUID` exists only on HTTPS and localhost.
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join(
    "",
  );
}

/** @returns {Conversation} */
export function newConversation() {
  return { id: newId(), title: "", updated: Date.now(), messages: [], leaf: -1 };
}

/** The messages on show, first to last. @param {Conversation} conversation */
export function branch({ messages, leaf }) {
  const shown = [];
  for (let message = messages[leaf]; message; message = messages[message.parent])
    shown.push(message);
  return shown.reverse();
}

/** @param {Conversation} conversation @param {Message} message */
export function append(conversation, message) {
  conversation.leaf = conversation.messages.push(message) - 1;
  conversation.updated = Date.now();
  conversation.title ||= [...message.content.trim().slice(0, 200).replace(/\s+/g, " ")]
    .slice(0, 80)
    .join("");
}

/** A message and the others that were tried in its place. @param {Conversation} conversation @param {Message} message */
export function versions({ messages }, message) {
  return messages.filter((other) => other.parent === message.parent);
}

/** Shows `message`, and the latest of what followed it. @param {Conversation} conversation @param {Message} message */
export function follow(conversation, message) {
  const { messages } = conversation;
  for (
    let at = messages.indexOf(message);
    at >= 0;
    at = messages.findLastIndex((next) => next.parent === at)
  ) {
    conversation.leaf = at;
  }
}

/** @param {any} value @returns {value is Conversation} */
export function isConversation(value) {
  const areAll = (/** @type {string} */ type, /** @type {unknown[]} */ fields) =>
    fields.every((field) => field === undefined || typeof field === type);
  const isIndex = (/** @type {number} */ index, /** @type {number} */ end) =>
    Number.isInteger(index) && index >= -1 && index < end;
  const isMessage = (/** @type {any} */ message, /** @type {number} */ at) =>
    ["user", "assistant"].includes(message?.role) &&
    typeof message.content === "string" &&
    isIndex(message.parent, at) &&
    areAll("string", [message.reasoning, message.model, message.finish, message.error]) &&
    areAll("number", [message.promptTokens, message.tokens, message.tokensPerSecond]);
  return (
    typeof value?.id === "string" &&
    /^[\w-]{1,64}$/.test(value.id) &&
    typeof value.title === "string" &&
    Number.isFinite(value.updated) &&
    Array.isArray(value.messages) &&
    value.messages.every(isMessage) &&
    isIndex(value.leaf, value.messages.length)
  );
}
