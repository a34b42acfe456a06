// Conversations in the browser's storage, and in files. Both hold the same document; storage has
// one for each conversation, so that tabs do not overwrite each other's.

import { isConversation, newId } from "./conversation.js";

/** @import { Conversation } from "./conversation.js" */

const FORMAT = "kiln-conversations";
const VERSION = 1;
const PREFIX = "kiln.conversation.";

/** @param {Conversation[]} conversations */
export function serialise(conversations) {
  return JSON.stringify({ format: FORMAT, version: VERSION, conversations });
}

/** @param {string} text @returns {Conversation[]} */
function parse(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON");
  }
  if (file?.format !== FORMAT) throw new Error("it was not exported from Kiln");
  if (file.version > VERSION) throw new Error("it is from a newer Kiln");
  if (!Array.isArray(file.conversations) || !file.conversations.every(isConversation))
    throw new Error("it is damaged");
  return file.conversations;
}

/** What cannot be read is left where it is, for a newer Kiln. @param {string} id */
export function load(id) {
  try {
    return parse(localStorage.getItem(PREFIX + id) ?? "")[0];
  } catch {
    return undefined;
  }
}

/** Newest first. */
export function loadAll() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys
    .flatMap((key) => load(key.slice(PREFIX.length)) ?? [])
    .sort((a, b) => b.updated - a.updated);
}

/** @param {Conversation} conversation */
export function save(conversation) {
  try {
    localStorage.setItem(PREFIX + conversation.id, serialise([conversation]));
  } catch {
    throw new Error("the browser's storage is full. Export your conversations, then delete some");
  }
}

/** @param {string} id */
export function remove(id) {
  localStorage.removeItem(PREFIX + id);
}

/** Adds a file's conversations, replacing none, and says how many were new. @param {Blob} file */
export async function importFile(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = bytes[0] === 0xff ? "utf-16le" : bytes[0] === 0xfe ? "utf-16be" : "utf-8";
  const known = new Set(loadAll().map(({ messages }) => JSON.stringify(messages)));
  const fresh = parse(new TextDecoder(encoding).decode(bytes)).filter(
    ({ messages }) => !known.has(JSON.stringify(messages)),
  );
  for (const conversation of fresh) {
    const isTaken = localStorage.getItem(PREFIX + conversation.id) !== null;
    save(isTaken ? { ...conversation, id: newId() } : conversation);
  }
  return fresh.length;
}
