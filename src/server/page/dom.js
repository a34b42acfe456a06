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
export function icon(name) {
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

/** @param {string} label @param {() => void} onclick */
export function textButton(label, onclick, className = "") {
  return element("button", { type: "button", className, onclick }, [label]);
}

/** @param {string} label @param {() => string} text */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    const isCopied = await copy(text());
    button.replaceChildren(isCopied ? icon("done") : "Select the text to copy it");
    button.focus();
    setTimeout(() => button.replaceChildren(icon("copy")), isCopied ? 1500 : 5000);
  });
  return button;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that came over plain HTTP from another machine has no clipboard API.
    const field = document.body.appendChild(element("textarea", { value: text }));
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    return isCopied;
  }
}

/** Leaves an equal text alone, with its selection. @param {Node} node @param {string} text */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Moves as few nodes as it can, since a moved one loses the focus. @param {Element} parent @param {Element[]} nodes */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = node.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Keeps one view for each key from one drawing to the next.
 * @template View
 */
export class ViewCache {
  /** @type {Map<string, View>} */
  views = new Map();

  /**
   * @template Item
   * @param {Item[]} items
   * @param {(item: Item) => string} keyOf
   * @param {(item: Item) => View} make
   * @returns {[Item, View][]}
   */
  pair(items, keyOf, make) {
    const old = this.views;
    this.views = new Map();
    return items.map((item) => {
      const view = old.get(keyOf(item)) ?? make(item);
      this.views.set(keyOf(item), view);
      return [item, view];
    });
  }
}

/** If `change` takes the focused control away, the focus goes to the main field. @param {() => void} change */
export function keepingFocus(change) {
  const before = document.activeElement;
  change();
  if (!(before instanceof HTMLElement) || before === document.body) return;
  const isUsable = (/** @type {Element} */ it) => it.checkVisibility() && !it.matches(":disabled");
  const now = document.activeElement;
  if (now && now !== document.body && isUsable(now)) return;
  if (isUsable(before)) before.focus();
  else focusMainField();
}

export function focusMainField() {
  const inDialog = document.querySelector("dialog[open] [data-main]:enabled");
  // On a touch screen, a focused field would bring up the keyboard.
  const id = isTouchScreen() ? "scroller" : "prompt";
  (inDialog instanceof HTMLElement ? inDialog : byId(id, HTMLElement)).focus();
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

const [DOUBLE_CLICK_MS, DOUBLE_CLICK_PIXELS] = [400, 12];

/**
 * For buttons that put another in their place, which the second click of a double click would hit.
 * @param {HTMLElement[]} areas
 */
export function ignoreDoubleClicks(...areas) {
  /** @type {MouseEvent | undefined} */
  let last;
  const isNearLast = (/** @type {MouseEvent} */ { clientX, clientY }) =>
    last && Math.hypot(clientX - last.clientX, clientY - last.clientY) < DOUBLE_CLICK_PIXELS;
  const filter = (/** @type {MouseEvent} */ event) => {
    // The browser's own count is 0 for a key, and is not always 2 for a second click.
    const isSoon = event.timeStamp - (last?.timeStamp ?? 0) < DOUBLE_CLICK_MS;
    if (event.detail > 1 || (event.detail === 1 && isSoon && isNearLast(event))) {
      event.preventDefault();
      event.stopImmediatePropagation();
    } else if (event.type === "click") last = event;
  };
  addEventListener("mousemove", (event) => {
    if (!isNearLast(event)) last = undefined;
  });
  for (const area of areas)
    for (const type of /** @type {const} */ (["mousedown", "click"]))
      area.addEventListener(type, filter, true);
}

/** @param {number} bytes */
export function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  const number = (bytes / 1000 ** power).toLocaleString([], { maximumSignificantDigits: 3 });
  return `${number} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {unknown} error */
export function describe(error) {
  return error instanceof Error ? error.message : String(error);
}

/** Enter, unless it makes a new line or picks a word in an input method. @param {KeyboardEvent} event */
export function isSubmit(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing;
}
