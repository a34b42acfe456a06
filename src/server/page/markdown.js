// Shows Markdown. The server parses it into a tree, from which only the elements and attributes
// that are listed here are built. Until that tree arrives, or if it cannot, the text is shown plain.

import { parseMarkdown } from "./api.js";
import { copyButton, element } from "./dom.js";
import { highlight } from "./highlight.js";

/** @import { Tree } from "./api.js" */

const words = (/** @type {string} */ text) => new Set(text.split(/\s+/));
const HTML = words("p h1 h2 h3 h4 h5 h6 blockquote ul ol li tr th td em strong del code br hr");
const MATHML = words(`math mrow mi mn mo ms mtext mspace mfrac msqrt mroot msub msup msubsup munder
  mover munderover mmultiscripts mprescripts mtable mtr mtd mpadded mphantom mstyle menclose`);
const MATHML_ATTRIBUTES = words(`display displaystyle scriptlevel mathvariant accent accentunder
  form largeop movablelimits stretchy symmetric lspace rspace minsize maxsize linethickness notation
  width height depth voffset`);
const MATHML_STYLES = /^(text-align|justify-items|(padding|border)-(left|right|top|bottom))$/;
const BARE_URL =
  /(\bhttps?:\/\/(?:[^\s<>()]|\([^\s<>()]*\)){0,2000}(?:[^\s<>().,;:!?'"*_~\]]|\([^\s<>()]*\)))/;
/** The server's limits on one request. A UTF-16 unit takes at most three bytes. */
const [MAX_TEXTS, MAX_UNITS] = [256, 2 ** 20 / 3];
const MIN_PAUSE_MS = 30;

/** The text that each container shows or is waiting for. @type {WeakMap<HTMLElement, string>} */
const texts = new WeakMap();
/** The name and attributes that each element was built from. @type {WeakMap<Node, string>} */
const origins = new WeakMap();
/** @type {Set<HTMLElement>} */
const waiting = new Set();
let isParsing = false;

/** @param {HTMLElement} container @param {string} text */
export function showMarkdown(container, text) {
  if ((texts.get(container) ?? "") === text) return;
  texts.set(container, text);
  const isTooLong = text.length > MAX_UNITS;
  if (isTooLong || !container.firstElementChild) showPlain(container);
  if (isTooLong) waiting.delete(container);
  else request(container);
}

/** Tries again what is still plain, for when the server has come back. */
export function retryMarkdown() {
  for (const container of document.querySelectorAll(".markdown.plain"))
    if (container instanceof HTMLElement && (texts.get(container) ?? "").length <= MAX_UNITS)
      request(container);
}

/** @param {HTMLElement} container */
function showPlain(container) {
  container.classList.add("plain");
  container.textContent = texts.get(container) ?? "";
}

/** @param {HTMLElement} container */
function request(container) {
  waiting.add(container);
  if (!isParsing) queueMicrotask(parseWaiting);
  isParsing = true;
}

async function parseWaiting() {
  while (waiting.size > 0) {
    let units = 0;
    const fits = (/** @type {HTMLElement} */ container, /** @type {number} */ at) => {
      units += texts.get(container)?.length ?? 0;
      return at < MAX_TEXTS && units <= MAX_UNITS;
    };
    const [batch, start] = [[...waiting].filter(fits), performance.now()];
    for (const container of batch) waiting.delete(container);
    const trees = await parseMarkdown(batch.map((it) => texts.get(it) ?? "")).catch(() => []);
    for (const [at, container] of batch.entries()) showTree(container, trees[at]);
    // Resting for as long as that took leaves most of the processor to the model.
    const pause = Math.min(1000, Math.max(MIN_PAUSE_MS, performance.now() - start));
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
  isParsing = false;
}

/** @param {HTMLElement} container @param {Tree[] | undefined} trees */
function showTree(container, trees) {
  if (!trees || (texts.get(container) ?? "").length > MAX_UNITS) return showPlain(container);
  container.classList.remove("plain");
  patch(container, trees);
  for (const block of container.children) block.setAttribute("dir", "auto");
}

/**
 * Changes only what differs, so that a selection, a scrolled table or a button that is being
 * pressed survives the stream.
 * @param {Element} parent
 * @param {Tree[]} trees
 */
function patch(parent, trees) {
  const children = parent.closest("a, code, math") ? trees : trees.flatMap(linkUrls);
  let old = parent.firstChild;
  for (const tree of children) {
    const origin = typeof tree === "string" ? undefined : JSON.stringify(tree.slice(0, 2));
    let node = old;
    if (!node || origins.get(node) !== origin) {
      node = typeof tree === "string" ? new Text() : build(tree[0], tree[1]);
      if (origin) origins.set(node, origin);
      if (old) old.replaceWith(node);
      else parent.append(node);
    }
    fill(node, tree);
    old = node.nextSibling;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

/** @param {Tree} tree @returns {Tree[]} */
function linkUrls(tree) {
  if (typeof tree !== "string") return [tree];
  /** @type {(part: string, at: number) => Tree} */
  const link = (part, at) => (at % 2 ? ["a", { href: part }, [part]] : part);
  return tree.split(BARE_URL).map(link).filter(Boolean);
}

/** @param {ChildNode} node @param {Tree} tree */
function fill(node, tree) {
  if (typeof tree === "string") {
    if (!(node instanceof Text) || node.data === tree) return;
    if (tree.startsWith(node.data)) node.appendData(tree.slice(node.length));
    else node.data = tree;
  } else if (node instanceof Element) {
    const [name, { language = "" }, children] = tree;
    if (name !== "pre")
      return patch((name === "table" && node.querySelector("tbody")) || node, children);
    const [code, text] = [node.querySelector("code"), children.join("").replace(/\n$/, "")];
    if (!code || code.textContent === text) return;
    code.replaceChildren();
    for (const token of highlight(text, language)) code.append(token);
  }
}

/** @param {string} name @param {Record<string, string>} attributes @returns {Element} */
function build(name, attributes) {
  const { href = "", language = "", start, class: alignment = "" } = attributes;
  if (MATHML.has(name)) return buildMath(name, attributes);
  if (name === "pre") {
    const code = element("code");
    const copy = copyButton("Copy the code", () => code.textContent);
    return element("div", { className: "code" }, [
      element("header", { dir: "ltr" }, [element("span", {}, [language]), copy]),
      element("pre", { dir: "ltr", tabIndex: 0 }, [code]),
    ]);
  }
  if (name === "table") {
    const table = element("table", {}, [element("tbody")]);
    return element("div", { className: "table", tabIndex: 0 }, [table]);
  }
  if (name === "a" && /^(https?:\/\/|mailto:)/i.test(href))
    return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  const node = document.createElement(HTML.has(name) ? name : "span");
  if (start) node.setAttribute("start", start);
  if (["left", "center", "right"].includes(alignment)) node.className = alignment;
  return node;
}

/** @param {string} name @param {Record<string, string>} attributes */
function buildMath(name, attributes) {
  const node = document.createElementNS("http://www.w3.org/1998/Math/MathML", name);
  for (const [key, value] of Object.entries(attributes))
    if (MATHML_ATTRIBUTES.has(key)) node.setAttribute(key, value);
  // These align the columns of equations, and draw the rules of arrays.
  for (const declaration of attributes.style?.split(";") ?? []) {
    const [property = "", value = ""] = declaration.split(":").map((part) => part.trim());
    if (MATHML_STYLES.test(property)) node.style.setProperty(property, value);
  }
  return node;
}
