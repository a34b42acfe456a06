// Conversations as one JSON document: an export, and also version 1 of the storage, which kept one
// such document for each conversation in `localStorage`.
//
// Version 2 adds attachments. A document without any is written as version 1, for older Kilns.

import { toBase64 } from "./attachments.js";
import { inOrder, newId } from "./conversation.js";
import * as store from "./store.js";

/** @import { Attachment, Conversation, MessageBody } from "./conversation.js" */

/** @typedef {{name: string, kind: Attachment["kind"], type: string, data: string}} ArchivedFile `data` is Base64. */
/** @typedef {MessageBody & {parent: number, attachments?: ArchivedFile[]}} ArchivedMessage `parent` is the index of an earlier message, or -1. */

/**
 * @typedef {object} Archived
 * @property {string} id
 * @property {string} title
 * @property {number} updated Milliseconds since 1970.
 * @property {ArchivedMessage[]} messages
 * @property {number} leaf The index of the last message on show, or -1.
 */

const FORMAT = "kiln-conversations";
const VERSION = 2;
const OLD_PREFIX = "kiln.conversation.";
/** Browsers have no longer strings than about this. */
const MAX_BYTES = 500e6;

/** @param {Conversation} conversation @returns {Promise<Archived>} */
async function archive(conversation) {
  const ordered = inOrder(conversation);
  const indices = new Map(ordered.map(({ id }, at) => [id, at]));
  const encode = async (/** @type {Attachment} */ { name, kind, blob }) => ({
    name,
    kind,
    type: blob.type,
    data: await toBase64(blob),
  });
  const messages = ordered.map(async ({ id: _id, order: _order, attachments, ...rest }) => ({
    ...rest,
    parent: indices.get(rest.parent) ?? -1,
    ...(attachments && { attachments: await Promise.all(attachments.map(encode)) }),
  }));
  const { title = "", updated = 0, leaf = "" } = conversation.fields;
  return {
    id: conversation.id,
    title,
    updated,
    messages: await Promise.all(messages),
    leaf: indices.get(leaf) ?? -1,
  };
}

/** The same document always gives the same records. @param {Archived} archived @returns {Conversation} */
function restore({ id, title, updated, messages, leaf }) {
  const idOf = (/** @type {number} */ index) => (index < 0 ? "" : `m${index}`);
  const decode = (/** @type {ArchivedFile} */ { name, kind, type, data }) => {
    const text = atob(data);
    const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    return { name, kind, blob: new Blob([bytes], { type }) };
  };
  const entries = messages.map(({ attachments, parent, ...rest }, order) => [
    idOf(order),
    {
      ...rest,
      id: idOf(order),
      parent: idOf(parent),
      order,
      ...(attachments && { attachments: attachments.map(decode) }),
    },
  ]);
  const fields = { title, updated, leaf: idOf(leaf) };
  return { id, fields, messages: Object.fromEntries(entries), drafts: {} };
}

/** @param {any} value @returns {value is Archived} */
function isArchived(value) {
  const areAll = (/** @type {string} */ type, /** @type {unknown[]} */ fields) =>
    fields.every((field) => field === undefined || typeof field === type);
  const isIndex = (/** @type {number} */ index, /** @type {number} */ end) =>
    Number.isInteger(index) && index >= -1 && index < end;
  const isFile = (/** @type {any} */ file) =>
    ["text", "image", "audio"].includes(file?.kind) &&
    [file.name, file.type, file.data].every((field) => typeof field === "string") &&
    file.data.length % 4 === 0 &&
    !/[^A-Za-z0-9+/]/.test(file.data.replace(/==?$/, ""));
  const isMessage = (/** @type {any} */ it, /** @type {number} */ at) =>
    ["user", "assistant"].includes(it?.role) &&
    typeof it.content === "string" &&
    isIndex(it.parent, at) &&
    areAll("string", [it.reasoning, it.model, it.finish, it.error]) &&
    areAll("number", [it.promptTokens, it.tokens, it.tokensPerSecond]) &&
    areAll("number", [it.forgotten, it.omitted]) &&
    (it.attachments === undefined ||
      (Array.isArray(it.attachments) && it.attachments.every(isFile)));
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

/** @param {string} text @returns {Archived[]} */
function parse(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON");
  }
  if (file?.format !== FORMAT) throw new Error("it was not exported from Kiln");
  if (file.version > VERSION) throw new Error("it is from a newer Kiln");
  if (!Array.isArray(file.conversations) || !file.conversations.every(isArchived))
    throw new Error("it is damaged");
  return file.conversations;
}

async function archiveAll() {
  return Promise.all((await store.loadAll()).map(archive));
}

/** It includes what the storage had no room for. `unread` has the titles of those that are not whole. */
export async function exportAll() {
  const all = await archiveAll();
  const isWhole = (/** @type {Archived} */ { id }) => store.isLoaded(store.get(id));
  const conversations = all.filter((it) => isWhole(it) || it.messages.length > 0);
  const hasFiles = conversations.some(({ messages }) => messages.some((it) => it.attachments));
  const text = JSON.stringify({ format: FORMAT, version: hasFiles ? VERSION : 1, conversations });
  const unread = all.filter((it) => !isWhole(it)).map(({ title }) => title);
  return { file: new Blob([text], { type: "application/json" }), unread };
}

/** Equal for the same messages, whatever the order of their fields. @param {Archived} archived */
function signature({ messages }) {
  return JSON.stringify(messages.map((message) => Object.entries(message).sort()));
}

/** Adds all of a file's new conversations or none, and returns their number. @param {Blob} file */
export async function importFile(file) {
  if (file.size > MAX_BYTES) throw new Error("it is over 500 MB");
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = bytes[0] === 0xff ? "utf-16le" : bytes[0] === 0xfe ? "utf-16be" : "utf-8";
  const offered = parse(new TextDecoder(encoding).decode(bytes));
  const known = new Set((await archiveAll()).map(signature));
  const ids = new Set();
  const fresh = offered
    .filter((archived) => !known.has(signature(archived)))
    .map((archived) => {
      const id = store.isTaken(archived.id) || ids.has(archived.id) ? newId() : archived.id;
      ids.add(id);
      return restore({ ...archived, id });
    });
  await store.addAll(fresh);
  return fresh.length;
}

/** Moves version 1 of the storage into the database. What cannot be read or saved stays there. */
export async function migrate() {
  const moved = [];
  for (const [key, text] of oldEntries()) {
    try {
      for (const archived of parse(text)) {
        // It may have been moved before, and continued since both here and in an older Kiln's tab.
        // That only ever adds messages, and their ids are not those of any that were written here.
        const isLatest = archived.updated > (store.get(archived.id).fields.updated ?? -Infinity);
        const rows = store.rowsOf(restore(archived));
        store.change(rows.filter(({ table }) => isLatest || table === "messages"));
      }
      moved.push(key);
    } catch {
      // A newer Kiln may be able to read it.
    }
  }
  if (moved.length > 0 && (await store.flush()))
    for (const key of moved) localStorage.removeItem(key);
}

/** @returns {[string, string][]} */
function oldEntries() {
  try {
    return Object.entries(localStorage).filter(([key]) => key.startsWith(OLD_PREFIX));
  } catch {
    return [];
  }
}
