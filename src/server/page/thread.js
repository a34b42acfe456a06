// Shows the messages of a conversation.

import { branch, versions } from "./conversation.js";
import { byId, copyButton, element, iconButton, isSubmit } from "./dom.js";
import { showMarkdown } from "./markdown.js";

/** @import { Conversation, Message } from "./conversation.js" */

/**
 * @typedef {object} Actions
 * @property {(message: Message, text: string) => void} edit
 * @property {(message: Message) => void} retry
 * @property {(message: Message) => void} follow
 */

/** @typedef {{message: Message, status: string}} Writing The reply that is arriving. */

const thread = byId("thread", HTMLElement);
const scroller = byId("scroller", HTMLElement);
/** @type {WeakMap<Message, MessageView>} */
const views = new WeakMap();

class MessageView {
  summary = element("summary");
  thoughts = element("div", { className: "markdown" });
  reasoning = element("details", { className: "reasoning" }, [this.summary, this.thoughts]);
  content = element("div", { className: "content" });
  fault = element("p", { className: "fault", role: "alert" });
  footer = element("footer");
  node = element("article", {}, [this.reasoning, this.content, this.fault, this.footer]);

  /** @param {Message} message */
  constructor(message) {
    this.message = message;
    this.node.className = `message ${message.role}`;
    if (message.role === "user") this.content.append(message.content);
    else this.content.classList.add("markdown");
  }

  /** @param {string} [status] Given while the message is being written. */
  update(status) {
    const { role, content, reasoning, error } = this.message;
    this.node.ariaBusy = String(status !== undefined);
    this.reasoning.hidden = !reasoning;
    this.summary.textContent = status !== undefined && !content ? "Reasoning…" : "Reasoning";
    showMarkdown(this.thoughts, reasoning ?? "");
    if (role === "assistant") showMarkdown(this.content, content);
    this.fault.hidden = !error;
    this.fault.textContent = error ?? "";
    this.footer.replaceChildren(
      element("span", { className: "speed" }, [status || statistics(this.message)]),
    );
  }

  /** @param {Conversation} conversation @param {Actions} actions @param {boolean} isBusy */
  addButtons(conversation, actions, isBusy) {
    const { message } = this;
    const again =
      message.role === "user"
        ? iconButton("edit", "Edit", () => this.edit(actions))
        : iconButton("retry", "Retry", () => actions.retry(message));
    again.disabled = isBusy;
    this.footer.prepend(copyButton("Copy", message.content), again);

    const all = versions(conversation, message);
    if (all.length === 1) return;
    const at = all.indexOf(message);
    const step = (
      /** @type {string} */ name,
      /** @type {string} */ label,
      /** @type {Message=} */ to,
    ) =>
      Object.assign(
        iconButton(name, label, () => to && actions.follow(to)),
        { disabled: isBusy || !to },
      );
    const [previous, next] = [
      step("previous", "Previous version", all[at - 1]),
      step("next", "Next version", all[at + 1]),
    ];
    this.footer.prepend(
      element("span", { className: "versions" }, [previous, `${at + 1} / ${all.length}`, next]),
    );
  }

  /** @param {Actions} actions */
  edit(actions) {
    const field = element("textarea", {
      value: this.message.content,
      ariaLabel: "Edit the message",
    });
    const close = () => editor.replaceWith(this.node);
    const editor = element("form", { className: "editor" }, [
      field,
      element("button", { type: "button", onclick: close }, ["Cancel"]),
      element("button", { className: "primary" }, ["Send"]),
    ]);
    editor.addEventListener("submit", (event) => {
      event.preventDefault();
      if (field.value.trim()) actions.edit(this.message, field.value);
    });
    field.addEventListener("keydown", (event) => {
      if (event.key === "Escape") close();
      if (!isSubmit(event)) return;
      event.preventDefault();
      editor.requestSubmit();
    });
    this.node.replaceWith(editor);
    field.focus();
  }
}

/** @param {Message} message */
function statistics({ tokens, tokensPerSecond, finish }) {
  const parts = [
    tokens && `${tokens.toLocaleString()} ${tokens === 1 ? "token" : "tokens"}`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    finish === "stopped" && "stopped",
    finish === "length" && "cut off at the limit",
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Follows the end of the thread, unless the user has scrolled away from it. @param {() => void} change */
function keepingPlace(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (wasAtEnd) scrollToEnd();
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

/** @param {Conversation} conversation @param {Actions} actions @param {Writing} [writing] */
export function showThread(conversation, actions, writing) {
  keepingPlace(() => {
    const nodes = branch(conversation).map((message) => {
      const view = views.get(message) ?? new MessageView(message);
      views.set(message, view);
      view.update(message === writing?.message ? writing.status : undefined);
      if (message !== writing?.message)
        view.addButtons(conversation, actions, writing !== undefined);
      view.footer.title = message.model ?? "";
      return view.node;
    });
    const isSame =
      nodes.length === thread.children.length &&
      nodes.every((node, at) => node === thread.children[at]);
    if (!isSame) thread.replaceChildren(...nodes);
    byId("welcome", HTMLElement).hidden = nodes.length > 0;
  });
}

/** @param {Writing} writing */
export function showWriting({ message, status }) {
  keepingPlace(() => views.get(message)?.update(status));
}
