// The records in IndexedDB, which is version 2 of the page's storage.
//
// Each field, message and draft of a conversation is a record of its own, under the key
// [conversation, name]. A write never depends on a read, so two tabs can overwrite each other only
// by changing the very same thing.

/** @typedef {"fields" | "messages" | "drafts"} Table */

/**
 * @typedef {object} Row
 * @property {Table} table
 * @property {string} conversation
 * @property {string} name
 * @property {unknown} value In a write, `undefined` deletes the record.
 */

/** @type {Table[]} */
export const TABLES = ["fields", "messages", "drafts"];
const [NAME, VERSION] = ["kiln", 2];

/** @type {IDBDatabase | undefined} */
let database;
let wasOpen = false;
let fault = new Error("the browser's storage is not open");

/** Never fails: without a database, every later write says why. */
export async function open() {
  try {
    const request = indexedDB.open(NAME, VERSION);
    request.onupgradeneeded = () => {
      for (const table of TABLES)
        request.result.createObjectStore(table, { keyPath: ["conversation", "name"] });
    };
    database = await new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });
    wasOpen = true;
    request.result.onversionchange = () => {
      database?.close();
      database = undefined;
      fault = new Error("another tab has changed the browser's storage; export, then reload");
    };
  } catch (error) {
    const isNewer = error instanceof DOMException && error.name === "VersionError";
    fault = new Error(
      isNewer
        ? "the browser's storage is from a newer Kiln; use that, or export before you leave"
        : "the browser allows this page no storage; export before you leave",
    );
  }
}

/** @param {string} conversation */
function keysOf(conversation) {
  // An array sorts after every string.
  return IDBKeyRange.bound([conversation], [conversation, []]);
}

/** @param {IDBTransaction} transaction @returns {Promise<void>} */
function completion(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve();
    transaction.onabort = () => reject(transaction.error);
  });
}

/** @param {Table[]} tables @param {string} [conversation] @returns {Promise<Row[]>} */
export async function read(tables, conversation) {
  if (!wasOpen) return [];
  if (!database) throw fault;
  const transaction = database.transaction(tables);
  const range = conversation === undefined ? undefined : keysOf(conversation);
  const requests = tables.map((table) => transaction.objectStore(table).getAll(range));
  await completion(transaction);
  return requests.flatMap(({ result }, at) => result.map((row) => ({ ...row, table: tables[at] })));
}

/**
 * Does all of it or none.
 * @param {Row[]} rows
 * @param {string[]} [erased] Conversations whose records are deleted first.
 */
export async function write(rows, erased = []) {
  if (!database) throw fault;
  const transaction = database.transaction(TABLES, "readwrite");
  const done = completion(transaction);
  try {
    for (const conversation of erased)
      for (const table of TABLES) transaction.objectStore(table).delete(keysOf(conversation));
    for (const { table, conversation, name, value } of rows) {
      if (value === undefined) transaction.objectStore(table).delete([conversation, name]);
      else transaction.objectStore(table).put({ conversation, name, value });
    }
    // Without this, a page that is being closed would not wait for the commit.
    transaction.commit();
  } catch (error) {
    done.catch(() => {});
    transaction.abort();
    throw explained(error);
  }
  await done.catch((error) => Promise.reject(explained(error)));
}

/** @param {unknown} error */
function explained(error) {
  return error instanceof DOMException && error.name === "QuotaExceededError"
    ? new Error("the browser's storage is full; export your conversations, then delete some")
    : new Error(`the browser's storage failed (${error}); export your conversations`);
}
