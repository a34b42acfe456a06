// Small helpers for building the page. Text only ever enters it as text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
export function element(tag, properties = {}, children = []) {
  const node = document.createElement(tag);
  Object.assign(node, properties);
  for (const child of children) node.append(child);
  return node;
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function byId(id, kind) {
  const node = document.getElementById(id);
  if (node instanceof kind) return node;
  throw new Error(`the page has no ${kind.name} #${id}`);
}

/** @param {string} id @param {() => void} action */
export function onClick(id, action) {
  byId(id, HTMLElement).addEventListener("click", action);
}

/** @param {string} name */
function icon(name) {
  const space = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(space, "svg");
  svg.ariaHidden = "true";
  svg.appendChild(document.createElementNS(space, "use")).setAttribute("href", `#i-${name}`);
  return svg;
}

/** @param {string} name @param {string} label @param {() => void} onclick */
export function iconButton(name, label, onclick) {
  return element(
    "button",
    { type: "button", className: "icon", title: label, ariaLabel: label, onclick },
    [icon(name)],
  );
}

/** @param {string} label @param {string} text */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(text);
    button.replaceChildren(icon("done"));
    button.focus();
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page that came over plain HTTP from another machine has no clipboard API.
    const field = document.body.appendChild(element("textarea", { value: text }));
    field.select();
    document.execCommand("copy");
    field.remove();
  }
}

let toastTimer = 0;

/** @param {string} text @param {() => void} [undo] */
export function toast(text, undo) {
  const box = byId("toast", HTMLElement);
  const hide = () => {
    box.hidden = true;
  };
  box.replaceChildren(text);
  if (undo)
    box.appendChild(element("button", { onclick: undo }, ["Undo"])).addEventListener("click", hide);
  box.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hide, 10_000);
}

/** @param {unknown} error */
export function describe(error) {
  return error instanceof Error ? error.message : String(error);
}

/** Enter, unless it makes a new line or picks a word in an input method. @param {KeyboardEvent} event */
export function isSubmit(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing;
}
