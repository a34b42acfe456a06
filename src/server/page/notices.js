// What the page has to tell: toasts, which go by themselves, and warnings, which stay.

import { byId, element, iconButton, keepingFocus, textButton } from "./dom.js";

const TOAST_MS = 10_000;
/** @type {Map<string, HTMLElement>} */
const warnings = new Map();

/** A toast with `undo` is never replaced by a later one. @param {string} text @param {() => void} [undo] */
export function toast(text, undo, milliseconds = TOAST_MS) {
  const [toasts, box] = [byId("toasts", HTMLElement), element("div", {}, [text])];
  const close = () => keepingFocus(() => box.remove());
  for (const old of toasts.querySelectorAll(".passing")) old.remove();
  if (undo) {
    const undoAndClose = () => {
      undo();
      close();
    };
    box.append(textButton("Undo", undoAndClose), iconButton("close", "Dismiss", close));
  } else box.className = "passing";
  toasts.append(box);
  setTimeout(close, milliseconds);
}

/**
 * Shows a warning in place of the last one on its topic. An empty text only removes that.
 * @param {string} topic
 * @param {string} text
 */
export function warn(topic, text, canDismiss = false) {
  const old = warnings.get(topic);
  if (old?.textContent === text) return;
  keepingFocus(() => old?.remove());
  warnings.delete(topic);
  if (!text) return;
  const box = element("div", { className: "fault", role: "alert" }, [text]);
  if (canDismiss) box.append(iconButton("close", "Dismiss", () => warn(topic, "")));
  warnings.set(topic, byId("warnings", HTMLElement).appendChild(box));
}
