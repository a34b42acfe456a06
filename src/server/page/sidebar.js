// The list of conversations: search, rename, delete, export and import.

import { byId, describe, element, iconButton, onClick, toast } from "./dom.js";
import * as store from "./store.js";

/** @import { Conversation } from "./conversation.js" */

/**
 * @typedef {object} Owner
 * @property {() => Conversation} current
 * @property {(conversation: Conversation) => void} save
 * @property {(id: string) => void} leave Called before a conversation is deleted.
 */

const search = byId("search", HTMLInputElement);
const DAY = 86_400_000;

/** @param {number} time */
function period(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY);
  return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days < 7 ? "This week" : "Earlier";
}

export class Sidebar {
  /** @param {Owner} owner */
  constructor(owner) {
    this.owner = owner;
    const file = byId("file", HTMLInputElement);
    search.addEventListener("input", () => this.show());
    onClick("menu", () => document.body.classList.toggle("toggled"));
    onClick("scrim", () => this.shutDrawer());
    onClick("export", () => this.export());
    onClick("import", () => file.click());
    file.addEventListener("change", async () => {
      const [chosen] = file.files ?? [];
      if (chosen) await this.import(chosen);
      file.value = "";
    });
  }

  show() {
    const wanted = search.value.trim().toLowerCase();
    const matches = (/** @type {string} */ text) => text.toLowerCase().includes(wanted);
    const found = store
      .loadAll()
      .filter(
        ({ title, messages }) => matches(title) || messages.some(({ content }) => matches(content)),
      );
    const nodes = found.flatMap((conversation, at) => {
      const [label, before] = [period(conversation.updated), found[at - 1]];
      const heading =
        before && period(before.updated) === label ? [] : [element("h2", {}, [label])];
      return [...heading, this.row(conversation)];
    });
    const empty = element("p", {}, [wanted ? "Nothing matches." : "No conversations yet."]);
    byId("conversations", HTMLElement).replaceChildren(...(nodes.length > 0 ? nodes : [empty]));
  }

  /** @param {Conversation} stored */
  row(stored) {
    const isOpen = stored.id === this.owner.current().id;
    const conversation = isOpen ? this.owner.current() : stored;
    const { id, title } = conversation;
    const link = element("a", { href: `#${id}`, title, onclick: () => this.shutDrawer() }, [
      title || "Untitled",
    ]);
    if (isOpen) link.ariaCurrent = "page";
    const rename = () => {
      conversation.title = prompt("Rename the conversation", title)?.trim() || title;
      this.owner.save(conversation);
    };
    const remove = () => {
      this.owner.leave(id);
      store.remove(id);
      this.show();
      toast("The conversation was deleted.", () => this.owner.save(conversation));
    };
    return element("div", { className: "conversation" }, [
      link,
      iconButton("edit", "Rename", rename),
      iconButton("delete", "Delete", remove),
    ]);
  }

  export() {
    // The open one comes from memory, since a full storage may not have its latest messages.
    const current = this.owner.current();
    const all = [current, ...store.loadAll().filter(({ id }) => id !== current.id)];
    const text = store.serialise(all.filter(({ messages }) => messages.length > 0));
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    element("a", { href, download: `kiln-${new Date().toISOString().slice(0, 10)}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** @param {File} file */
  async import(file) {
    try {
      const count = await store.importFile(file);
      toast(`Imported ${count} new ${count === 1 ? "conversation" : "conversations"}.`);
    } catch (error) {
      toast(`Cannot import ${file.name}: ${describe(error)}.`);
    }
    this.show();
  }

  focusSearch() {
    if (!search.checkVisibility()) document.body.classList.toggle("toggled");
    search.focus();
  }

  /** On a narrow screen the sidebar lies over the page. */
  shutDrawer() {
    if (byId("scrim", HTMLElement).checkVisibility()) document.body.classList.remove("toggled");
  }
}
