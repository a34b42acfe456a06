// The conversations as this tab sees them: the database's records, under the changes that it has
// not yet taken. Every change goes through here, and the views only draw what is here.

import { titleFrom } from "./conversation.js";
import * as database from "./database.js";
import { describe } from "./dom.js";
import { warn } from "./notices.js";

/** @import { Conversation, Fields, Message } from "./conversation.js" */
/** @import { Row, Table } from "./database.js" */

/** The conversation that holds the drafts of a chat that has not begun. No real id has a plus. */
export const NEW = "+new";
/** How long a deletion can be undone. */
export const UNDO_MS = 30_000;
/** The wait before a reply in progress is written again, and before a failed write is retried. */
const LAZY_MS = 400;
const DAY_MS = 86_400_000;

/** @type {Map<string, Conversation>} */
const conversations = new Map();
/** The conversations whose messages and drafts have been read, and not only their fields. */
const loaded = new Set();
/** The time of each deletion that this tab made. @type {Map<string, number>} */
const ownDeletions = new Map();
/** @type {Map<string, Row>} */
const unsaved = new Map();
const otherTabs = new BroadcastChannel("kiln.conversations");
let onChange = () => {};
let [lazyTimer, isQueued, isFailing] = [0, false, false];

/** @param {Omit<Row, "value">} row */
const keyOf = ({ table, conversation, name }) => `${table}/${conversation}/${name}`;

/** @param {() => void} listener Called after every change, from this tab or another. */
export async function open(listener) {
  await database.open();
  for (const row of (await read(["fields"])) ?? []) apply(row);
  onChange = listener;
  otherTabs.onmessage = ({ data }) => Promise.all(data.map(refresh)).then(onChange);
  addEventListener("pagehide", flush);
  addEventListener("beforeunload", (event) => isFailing && event.preventDefault());
  // A tab may have been closed before it erased what it deleted.
  for (const { id, fields } of conversations.values())
    if (fields.deleted) setTimeout(erase, fields.deleted + UNDO_MS - Date.now(), id);
}

/** @param {string} id */
export function get(id) {
  const conversation = conversations.get(id) ?? { id, fields: {}, messages: {}, drafts: {} };
  conversations.set(id, conversation);
  return conversation;
}

/** @param {Conversation} conversation */
export function exists({ fields }) {
  return fields.title !== undefined && !fields.deleted;
}

/** Whether any record has this id, even that of a deletion. @param {string} id */
export function isTaken(id) {
  return Object.keys(get(id).fields).length > 0;
}

/** The latest first. Those that were never loaded have only their fields. */
export function list() {
  const all = [...conversations.values()].filter(exists);
  return all.sort((a, b) => (b.fields.updated ?? 0) - (a.fields.updated ?? 0));
}

/** @param {string} id */
export async function load(id) {
  loaded.add(id);
  await refresh(id);
  return get(id);
}

/** @param {Row} row */
function apply({ table, conversation, name, value }) {
  const records = /** @type {Record<string, unknown>} */ (get(conversation)[table]);
  if (value === undefined) delete records[name];
  else records[name] = value;
}

/** @param {Table[]} tables @param {string} [id] */
function read(tables, id) {
  return database.read(tables, id).catch((error) => {
    warn("reading", `The browser's storage cannot be read (${error}). Reload the page.`);
  });
}

/** @param {string} id */
async function refresh(id) {
  /** @type {Table[]} */
  const tables = loaded.has(id) ? database.TABLES : ["fields"];
  const rows = await read(tables, id);
  if (!rows) return;
  for (const table of tables) get(id)[table] = {};
  for (const row of [...rows, ...unsaved.values()]) if (row.conversation === id) apply(row);
}

/** The changes of one task are written together. @param {Row[]} rows */
export function change(rows, isLazy = false) {
  for (const row of rows) {
    apply(row);
    unsaved.set(keyOf(row), row);
  }
  if (isLazy || isFailing) lazyTimer ||= setTimeout(flush, LAZY_MS);
  else if (!isQueued) {
    isQueued = true;
    queueMicrotask(flush);
  }
  onChange();
}

/** Says whether everything is saved. What is not stays in this tab, and goes with the next write. */
export async function flush() {
  clearTimeout(lazyTimer);
  [lazyTimer, isQueued] = [0, false];
  const rows = [...unsaved.values()];
  try {
    if (rows.length > 0) await database.write(rows);
  } catch (error) {
    isFailing = true;
    warn("storage", `The latest changes are only in this tab: ${describe(error)}.`);
    return false;
  }
  for (const row of rows) if (unsaved.get(keyOf(row)) === row) unsaved.delete(keyOf(row));
  isFailing = false;
  warn("storage", "");
  announce(rows);
  return true;
}

/** @param {Row[]} rows */
function announce(rows) {
  if (rows.length > 0) otherTabs.postMessage([...new Set(rows.map((row) => row.conversation))]);
}

/** @param {Conversation} conversation @returns {Row[]} */
export function rowsOf(conversation) {
  return database.TABLES.flatMap((table) => rowsIn(conversation.id, table, conversation[table]));
}

/** @param {string} conversation @param {Table} table @param {object} records @returns {Row[]} */
function rowsIn(conversation, table, records) {
  return Object.entries(records).map(([name, value]) => ({ table, conversation, name, value }));
}

/** Adds all of them, or throws and adds none. @param {Conversation[]} added */
export async function addAll(added) {
  const rows = added.flatMap(rowsOf);
  await database.write(rows);
  for (const row of rows) apply(row);
  announce(rows);
  onChange();
}

/** @param {string} id @param {Fields} fields */
export function setFields(id, fields) {
  change(rowsIn(id, "fields", fields));
}

/** @param {string} id @param {Partial<Conversation["drafts"]>} drafts `undefined` removes one. */
export function setDrafts(id, drafts) {
  change(rowsIn(id, "drafts", drafts));
}

/** Adds a message, and shows it. @param {string} id @param {Message} message */
export function append(id, message) {
  const title = get(id).fields.title === undefined ? { title: titleFrom(message) } : {};
  // Nothing of a new conversation is in the database, so there is nothing more to read.
  if ("title" in title) loaded.add(id);
  updateMessage(id, message, false);
  setFields(id, { ...title, leaf: message.id, updated: Date.now() });
}

/** @param {string} id @param {Message} message @param {boolean} isLazy */
export function updateMessage(id, message, isLazy) {
  change(rowsIn(id, "messages", { [message.id]: message }), isLazy);
}

/**
 * At first a deletion is only a field, so a reply that another tab is writing survives its undoing.
 * @param {string} id
 * @returns {Promise<() => void>} What undoes it.
 */
export async function remove(id) {
  const copy = rowsOf(await load(id));
  const deleted = Date.now();
  ownDeletions.set(id, deleted);
  setFields(id, { deleted });
  if (await flush()) setTimeout(erase, UNDO_MS, id);
  else await erase(id, true);
  return () => {
    const isErased = get(id).fields.title === undefined;
    change([...(isErased ? copy : []), ...rowsIn(id, "fields", { deleted: 0 })]);
  };
}

/** Whether another tab has deleted it, and that can still be undone. @param {Conversation} conversation */
export function isDeletedElsewhere({ id, fields: { title, deleted } }) {
  return title !== undefined && Boolean(deleted) && deleted !== ownDeletions.get(id);
}

/** @param {string} id @param {boolean} needsRoom Whether it cannot wait for an undoing. */
async function erase(id, needsRoom = false) {
  const { deleted } = get(id).fields;
  if (!deleted || (!needsRoom && Date.now() - deleted < UNDO_MS - LAZY_MS)) return;
  // The field stays for a day, so that what a tab writes late is erased at the next start.
  const isRecent = !needsRoom && Date.now() - deleted < DAY_MS;
  const rows = rowsIn(id, "fields", isRecent ? { deleted } : {});
  const isErased = await database.write(rows, [id]).then(
    () => true,
    () => false,
  );
  if (!isErased) return;
  for (const [key, row] of unsaved) if (row.conversation === id) unsaved.delete(key);
  await refresh(id);
  otherTabs.postMessage([id]);
  onChange();
  await flush();
}

/** The ids of the conversations with a message that holds `text`, which is in lower case. @param {string} text */
export async function search(text) {
  const rows = [...((await read(["messages"])) ?? []), ...unsaved.values()];
  const matches = (/** @type {Row} */ { table, value }) =>
    table === "messages" && /** @type {Message} */ (value).content.toLowerCase().includes(text);
  return new Set(rows.filter(matches).map((row) => row.conversation));
}

/** Every conversation with its messages, saved or not. */
export function loadAll() {
  return Promise.all(list().map(({ id }) => load(id)));
}
