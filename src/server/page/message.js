// The view of one message. Its controls are built once, so they keep the focus as it changes.

import { showAttachment } from "./attachments.js";
import {
  copyButton,
  element,
  iconButton,
  isSubmit,
  isTouchScreen,
  setChildren,
  setText,
  textButton,
} from "./dom.js";
import { showMarkdown } from "./markdown.js";
import { wasRefused, wasTooLong } from "./request.js";

/** @import { Message } from "./conversation.js" */
/** @import { Reply } from "./replies.js" */

/**
 * @typedef {object} Actions
 * @property {(id: string) => void} startEdit
 * @property {(id: string, text: string) => void} changeEdit
 * @property {(id: string) => void} cancelEdit
 * @property {(id: string) => void} sendEdit
 * @property {(message: Message) => void} retry
 * @property {(message: Message) => void} forget Retries without the older half of the chat.
 * @property {(message: Message, step: "previous" | "next") => void} follow
 * @property {() => void} startNew
 */

/**
 * @typedef {object} State
 * @property {Message} message
 * @property {Message[]} versions It and the others that were tried in its place.
 * @property {string | undefined} edit The text in its editor, if that is open.
 * @property {Reply | undefined} reply The one that is arriving in its conversation.
 * @property {boolean} canForget
 */

const SILENCE =
  "The server has sent nothing for a while. It may be loading the model, or it may have frozen. Wait, or stop and retry.";

export class MessageView {
  summary = element("summary");
  thoughts = element("div", { className: "markdown" });
  reasoning = element("details", { className: "reasoning" }, [this.summary, this.thoughts]);
  files = element("ul", { className: "attachments" });
  content = element("div", { className: "content", dir: "auto" });
  field = element("textarea", { ariaLabel: "Edit the message", dir: "auto" });
  faultText = element("p", { role: "alert" });
  remedies = element("div");
  fault = element("div", { className: "fault" }, [this.faultText, this.remedies]);
  position = element("span");
  speed = element("span", { className: "speed" });
  footer = element("footer");
  node = element("article");

  /** @param {Message} message @param {Actions} actions */
  constructor(message, actions) {
    const { id, parent, role } = message;
    /** @type {State} */
    this.state = { message, versions: [], edit: undefined, reply: undefined, canForget: false };
    this.node.className = `message ${role}`;
    if (role === "user") this.content.append(message.content);
    else this.content.classList.add("markdown");
    for (const file of message.attachments ?? []) this.files.append(showAttachment(file));

    const step = (/** @type {"previous" | "next"} */ name, /** @type {number} */ offset) =>
      iconButton(name, `${offset < 0 ? "Previous" : "Next"} version`, () => {
        const { versions } = this.state;
        const other = versions[versions.findIndex((it) => it.id === id) + offset];
        if (other) actions.follow(other, name);
      });
    this.previous = step("previous", -1);
    this.next = step("next", 1);
    const arrows = [this.previous, this.position, this.next];
    this.versions = element("span", { className: "versions" }, arrows);
    this.copy = copyButton("Copy", () => this.state.message.content);
    this.again =
      role === "user"
        ? iconButton("edit", "Edit", () => actions.startEdit(id))
        : iconButton("retry", "Retry", () => actions.retry(this.state.message));
    this.shorten = textButton("Shorten the message", () => actions.startEdit(parent));
    this.forget = textButton("Retry without the older half", () =>
      actions.forget(this.state.message),
    );
    this.leave = textButton("Start a new chat", actions.startNew);
    this.send = element("button", { className: "primary" }, ["Send"]);
    this.editor = this.buildEditor(id, actions);
  }

  /** @param {string} id @param {Actions} actions */
  buildEditor(id, actions) {
    const cancel = textButton("Cancel", () => actions.cancelEdit(id));
    const editor = element("form", { className: "editor" }, [this.field, cancel, this.send]);
    editor.addEventListener("submit", (event) => {
      event.preventDefault();
      actions.sendEdit(id);
    });
    this.field.addEventListener("input", () => actions.changeEdit(id, this.field.value));
    this.field.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) actions.cancelEdit(id);
      else if (isSubmit(event) && !isTouchScreen()) actions.sendEdit(id);
      else return;
      event.preventDefault();
    });
    return editor;
  }

  /** @param {State} state */
  show(state) {
    const { message, edit } = state;
    const { role, content, reasoning, attachments } = message;
    const own = state.reply?.message.id === message.id ? state.reply : undefined;
    // Only a reply that is arriving changes in place.
    if (!own && isSame(state, this.state)) return;
    this.state = state;
    const fault = own?.isSilent ? SILENCE : faultOf(message);
    this.node.ariaBusy = String(own !== undefined);
    setText(this.summary, own && !content ? "Reasoning…" : "Reasoning");
    showMarkdown(this.thoughts, reasoning ?? "");
    if (role === "assistant") showMarkdown(this.content, content);
    if (edit !== undefined && this.field.value !== edit) this.field.value = edit;
    setText(this.faultText, fault);
    this.showControls(own);
    const body = edit === undefined ? (content || own) && this.content : this.editor;
    setPresent(this.node, [
      reasoning && this.reasoning,
      attachments && this.files,
      body,
      fault && this.fault,
      this.footer,
    ]);
  }

  /** @param {Reply | undefined} own The reply that is being written to this message. */
  showControls(own) {
    const { message, versions, reply, canForget } = this.state;
    const at = versions.findIndex(({ id }) => id === message.id);
    setText(this.position, `${at + 1} / ${versions.length}`);
    // A button that is really disabled would lose the focus.
    this.previous.ariaDisabled = String(at === 0);
    this.next.ariaDisabled = String(at === versions.length - 1);
    this.send.disabled = this.forget.disabled = reply !== undefined;
    this.again.disabled = reply !== undefined && message.role === "assistant";
    setText(this.speed, own?.status || statistics(message, own !== undefined));
    const remedies = [wasTooLong(message) && this.shorten, canForget && this.forget, this.leave];
    setPresent(this.remedies, message.isContextFull ? remedies : []);
    const buttons = own ? [] : [this.copy, this.again];
    setPresent(this.footer, [versions.length > 1 && this.versions, ...buttons, this.speed]);
  }
}

/** @param {State} a @param {State} b */
function isSame(a, b) {
  const keys = /** @type {const} */ (["message", "edit", "reply", "canForget"]);
  return a.versions.length === b.versions.length && keys.every((key) => a[key] === b[key]);
}

/** @param {Element} parent @param {unknown[]} parts */
function setPresent(parent, parts) {
  const nodes = parts.filter((part) => part instanceof Element);
  setChildren(parent, nodes);
}

/** @param {Message} message */
function faultOf(message) {
  const { error = "", isContextFull } = message;
  if (wasRefused(message))
    return `${error.replace(/\.?$/, ".")} If you write on, the model will not see that message.`;
  return isContextFull ? "The model's context is full, so the reply ends here." : error;
}

/** @param {Message} message @param {boolean} isArriving In this tab. */
function statistics(message, isArriving) {
  const { model, tokens, tokensPerSecond, finish, isContextFull, forgotten, omitted } = message;
  const parts = [
    model,
    tokens && `${tokens.toLocaleString()} ${tokens === 1 ? "token" : "tokens"}`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    message.role === "assistant" && !(finish || message.error || isArriving) && "unfinished",
    finish === "stopped" && "stopped",
    finish === "length" && !isContextFull && "cut off at the token limit",
    forgotten && `without the first ${forgotten} messages`,
    omitted && `without ${omitted} ${omitted === 1 ? "file" : "files"} that this model cannot take`,
  ];
  return parts.filter(Boolean).join(" · ");
}
