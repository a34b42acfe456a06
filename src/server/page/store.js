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
/** Two tabs may be starting different chats, so each keeps the draft that it wrote. @type {Map<string, Row>} */
const ownDrafts = new Map();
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
  otherTabs.onmessage = (/** @type {MessageEvent<[string, Table[]][]>} */ { data }) =>
    Promise.all(data.map(([id, tables]) => refresh(id, tables))).then(onChange);
  addEventListener("pagehide", () => {
    for (const row of ownDrafts.values()) unsaved.set(keyOf(row), row);
    flush();
  });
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
  const wasLoaded = loaded.has(id);
  loaded.add(id);
  if (!(await refresh(id)) && !wasLoaded) loaded.delete(id);
  return get(id);
}

/** Whether this tab has its messages. @param {Conversation} conversation */
export function isLoaded({ id }) {
  return loaded.has(id);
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

/** Says whether it could be read. @param {string} id @param {Table[]} changed */
async function refresh(id, changed = database.TABLES) {
  const tables = changed.filter((table) => loaded.has(id) || table === "fields");
  const rows = tables.length > 0 ? await read(tables, id) : [];
  if (!rows) return false;
  for (const table of tables) get(id)[table] = {};
  const own = ownDrafts.get("text")?.value;
  const continuesOwn = (/** @type {Row} */ { value }) =>
    typeof value === "string" && typeof own === "string" && value !== own && value.startsWith(own);
  if (id === NEW && rows.some(continuesOwn)) ownDrafts.clear();
  for (const row of [...rows, ...ownDrafts.values(), ...unsaved.values()])
    if (row.conversation === id) apply(row);
  return true;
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
  const changes = [...Map.groupBy(rows, (row) => row.conversation)];
  const tablesOf = (/** @type {Row[]} */ own) => [...new Set(own.map((row) => row.table))];
  if (rows.length > 0) otherTabs.postMessage(changes.map(([id, own]) => [id, tablesOf(own)]));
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
  for (const { id } of added) loaded.add(id);
  announce(rows);
  onChange();
}

/** @param {string} id @param {Fields} fields */
export function setFields(id, fields) {
  change(rowsIn(id, "fields", fields));
}

/** @param {string} id @param {Partial<Conversation["drafts"]>} drafts `undefined` removes one. */
export function setDrafts(id, drafts) {
  const rows = rowsIn(id, "drafts", drafts);
  for (const row of id === NEW ? rows : []) {
    if (row.value === undefined) ownDrafts.delete(row.name);
    else ownDrafts.set(row.name, row);
  }
  change(rows);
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

/** The deletions that can still be undone, each with the milliseconds that are left. */
export function undoable() {
  return [...conversations.values()].flatMap(({ id, fields: { title, deleted = 0 } }) => {
    const left = deleted + UNDO_MS - LAZY_MS - Date.now();
    return title !== undefined && left > 0 ? [{ id, title, left }] : [];
  });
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
  otherTabs.postMessage([[id, database.TABLES]]);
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
