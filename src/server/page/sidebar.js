// The list of conversations: search, rename, delete, export and import.

import { exportAll, importFile } from "./archive.js";
import {
  byId,
  describe,
  element,
  iconButton,
  ignoreDoubleClicks,
  keepingFocus,
  onClick,
  setChildren,
  setText,
  ViewCache,
} from "./dom.js";
import { toast, warn } from "./notices.js";
import { replyIn } from "./replies.js";
import * as store from "./store.js";

const search = byId("search", HTMLInputElement);
const menu = byId("menu", HTMLElement);
const scrim = byId("scrim", HTMLElement);
const DAY = 86_400_000;
/** @type {ViewCache<ConversationRow>} */
const rows = new ViewCache();
/** @type {ViewCache<HTMLElement>} */
const headings = new ViewCache();
const empty = element("p");
/** The conversations with a message that matches the search. @type {Set<string>} */
let hits = new Set();

const query = () => search.value.trim().toLowerCase();

/** @param {number} time */
function period(time = 0) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY);
  return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days < 7 ? "This week" : "Earlier";
}

class ConversationRow {
  /** @param {string} id */
  constructor(id) {
    const rename = () => {
      const title = prompt("Rename the conversation", store.get(id).fields.title)?.trim();
      if (title) store.setFields(id, { title });
    };
    const remove = async () =>
      toast("The conversation was deleted.", await store.remove(id), store.UNDO_MS);
    this.link = element("a", { href: `#${id}`, dir: "auto" });
    this.link.addEventListener("click", shutDrawer);
    this.node = element("div", { className: "conversation" }, [
      this.link,
      iconButton("edit", "Rename", rename),
      iconButton("delete", "Delete", remove),
    ]);
  }
}

/** @param {string} openId */
export function showSidebar(openId) {
  const wanted = query();
  const found = store
    .list()
    .filter(({ id, fields }) => hits.has(id) || fields.title?.toLowerCase().includes(wanted));
  const pairs = rows.pair(
    found,
    ({ id }) => id,
    ({ id }) => new ConversationRow(id),
  );
  for (const [{ id, fields }, { link, node }] of pairs) {
    setText(link, fields.title || "Untitled");
    link.title = fields.title ?? "";
    link.ariaCurrent = id === openId ? "page" : null;
    node.classList.toggle("writing", replyIn(id) !== undefined);
  }
  const groups = [...Map.groupBy(pairs, ([{ fields }]) => period(fields.updated))];
  const nodes = headings
    .pair(
      groups,
      ([label]) => label,
      ([label]) => element("h2", {}, [label]),
    )
    .flatMap(([[, members], heading]) => [heading, ...members.map(([, row]) => row.node)]);
  setText(empty, wanted ? "Nothing matches." : "No conversations yet.");
  setChildren(byId("conversations", HTMLElement), nodes.length > 0 ? nodes : [empty]);
}

/** @param {() => void} redraw */
export function setUpSidebar(redraw) {
  const file = byId("file", HTMLInputElement);
  ignoreDoubleClicks(byId("conversations", HTMLElement));
  search.addEventListener("input", async () => {
    const wanted = query();
    const found = wanted ? await store.search(wanted) : new Set();
    if (wanted !== query()) return;
    hits = found;
    redraw();
  });
  onClick("menu", toggle);
  onClick("scrim", shutDrawer);
  onClick("export", download);
  onClick("import", () => file.click());
  file.addEventListener("change", () => {
    const [chosen] = file.files ?? [];
    if (chosen) upload(chosen);
    file.value = "";
  });
}

async function download() {
  try {
    const { file, unread } = await exportAll();
    const names = unread.map((title) => `“${title}”`).join(", ");
    const lack = `The export lacks what could not be read of ${names}. That is still stored; reload, and export again.`;
    warn("archive", names && lack, true);
    const href = URL.createObjectURL(file);
    element("a", { href, download: `kiln-${new Date().toISOString().slice(0, 10)}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    warn("archive", `Cannot export: ${describe(error)}.`, true);
  }
}

/** @param {File} file */
async function upload(file) {
  try {
    const count = await importFile(file);
    warn("archive", "");
    toast(`Imported ${count} new ${count === 1 ? "conversation" : "conversations"}.`);
  } catch (error) {
    warn("archive", `Nothing was imported from ${file.name}: ${describe(error)}.`, true);
    shutDrawer();
  }
}

function toggle() {
  document.body.classList.toggle("toggled");
  menu.ariaExpanded = String(search.checkVisibility());
  if (scrim.checkVisibility()) byId("new", HTMLElement).focus();
}

export function focusSearch() {
  if (!search.checkVisibility()) toggle();
  search.focus();
}

/** On a narrow screen the sidebar lies over the page. Says whether it did. */
export function shutDrawer() {
  const isOpen = scrim.checkVisibility();
  if (isOpen) keepingFocus(toggle);
  return isOpen;
}
