// A conversation is a tree of messages, so that an edit or a retry loses nothing.

/**
 * @typedef {object} Attachment
 * @property {string} name
 * @property {"text" | "image" | "audio"} kind
 * @property {Blob} blob Text is in UTF-8.
 */

/**
 * What is stored and exported of a message. A field may be added, but never changed.
 * @typedef {object} MessageBody
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning]
 * @property {string} [model] The name that the server gave in its answer.
 * @property {string} [finish] `stop`, `length`, or `stopped` by the user.
 * @property {string} [error]
 * @property {boolean} [isContextFull] The prompt was refused, or the reply cut off, for that reason.
 * @property {number} [forgotten] How many of the first messages the model was not shown.
 * @property {boolean} [isFileRefused] The prompt was refused for a file in it.
 * @property {number} [omitted] How many pictures and sounds the model could not take.
 * @property {number} [promptTokens]
 * @property {number} [tokens]
 * @property {number} [tokensPerSecond]
 */

/**
 * @typedef {object} MessagePlace
 * @property {string} id
 * @property {string} parent The id of the message before it, or "".
 * @property {number} order Greater than that of every message that its writer knew.
 * @property {Attachment[]} [attachments]
 */

/** @typedef {MessageBody & MessagePlace} Message */

/**
 * @typedef {object} Fields
 * @property {string} [title]
 * @property {number} [updated] Milliseconds since 1970.
 * @property {string} [leaf] The id of the last message on show.
 * @property {number} [deleted] When it was deleted, or 0 once that was undone.
 */

/**
 * @typedef {object} Conversation
 * @property {string} id
 * @property {Fields} fields
 * @property {Record<string, Message>} messages By their ids.
 * @property {{text?: string, files?: Attachment[], [edit: `edit:${string}`]: string}} drafts
 */

export function newId() {
  // `randomUUID` exists only on HTTPS and localhost.
  const parts = crypto.getRandomValues(new Uint32Array(3));
  return Array.from(parts, (part) => part.toString(36)).join("");
}

/** Every message, each after its parent. @param {Conversation} conversation */
export function inOrder({ messages }) {
  return Object.values(messages).sort((a, b) => a.order - b.order || (a.id < b.id ? -1 : 1));
}

/** The messages that lead to `leaf`, first to last. @param {Conversation} conversation */
export function branch({ messages, fields }, leaf = fields.leaf ?? "") {
  const shown = [];
  for (let message = messages[leaf]; message; message = messages[message.parent])
    shown.push(message);
  return shown.reverse();
}

/**
 * @param {Conversation} conversation
 * @param {string} parent
 * @param {MessageBody & {attachments?: Attachment[]}} body
 * @returns {Message}
 */
export function newMessage(conversation, parent, body) {
  return { ...body, id: newId(), parent, order: (inOrder(conversation).at(-1)?.order ?? 0) + 1 };
}

/** @param {Message} message */
export function titleFrom({ content, attachments }) {
  const text = content.trim() || attachments?.[0]?.name || "";
  return [...text.slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");
}

/** The messages that answer each message, or that start the conversation. @param {Conversation} conversation */
export function childrenByParent(conversation) {
  return Map.groupBy(inOrder(conversation), (message) => message.parent);
}

/** The id of the end of the latest branch through `message`. @param {Conversation} conversation @param {Message} message */
export function latestLeaf(conversation, message) {
  const children = childrenByParent(conversation);
  let leaf = message;
  for (let next = children.get(leaf.id)?.at(-1); next; next = children.get(leaf.id)?.at(-1))
    leaf = next;
  return leaf.id;
}
