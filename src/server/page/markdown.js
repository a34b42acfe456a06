// Markdown's blocks, built as DOM nodes. An unfinished block, as in a stream, is shown as far as it goes.

import { copyButton, element } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_]) *(?:\1 *){2,}$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const ALIGNMENT = /^:?-+:?$/;
const MAX_DEPTH = 16;
const MAX_COLUMNS = 64;

/** @typedef {{end: number, build: () => HTMLElement}} Block */
/** @typedef {(lines: string[], start: number, depth: number) => Block | undefined} Parser */

/** @type {WeakMap<Element, string>} */
const sources = new WeakMap();

/**
 * Rebuilds only the blocks that changed, so a selection or a scrolled table survives the stream.
 * @param {HTMLElement} parent
 * @param {string} text
 */
export function showMarkdown(parent, text) {
  const lines = text.split(/\r\n?|\n/);
  let [count, start] = [0, 0];
  for (const block of blocks(lines, 0)) {
    const source = lines.slice(start, block.end).join("\n");
    const old = parent.children[count];
    if (!old || sources.get(old) !== source) {
      const node = block.build();
      sources.set(node, source);
      if (old) old.replaceWith(node);
      else parent.append(node);
    }
    [count, start] = [count + 1, block.end];
  }
  while (parent.children.length > count) parent.lastElementChild?.remove();
}

/** @param {string[]} lines @param {number} depth @returns {Generator<Block>} */
function* blocks(lines, depth) {
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    const block = special(lines, start, depth) ?? paragraph(lines, start, depth);
    yield block;
    start = block.end;
  }
}

/** @type {Parser} */
function special(lines, start, depth) {
  const parsers = depth < MAX_DEPTH ? [code, heading, rule, quote, list, table] : [];
  for (const parse of parsers) {
    const block = parse(lines, start, depth);
    if (block) return block;
  }
  return undefined;
}

/** @param {string[]} lines @param {number} depth */
const nested = (lines, depth) => Array.from(blocks(lines, depth + 1), (block) => block.build());
/** @param {string | undefined} line */
const isBlank = (line) => !line?.trim();
/** @param {string} line */
const indentOf = (line) => line.search(/[^ ]|$/);
/** @param {string} line @param {number} most */
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

/** @param {string[]} lines @param {number} from @param {(line: string, at: number) => boolean} belongs */
function endOf(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end] ?? "", end)) end += 1;
  return end;
}

/** @param {string[]} lines @param {number} start @param {number} depth @returns {Block} */
function paragraph(lines, start, depth) {
  const end = endOf(lines, start + 1, (line, at) => !isBlank(line) && !special(lines, at, depth));
  return { end, build: () => element("p", {}, inline(lines.slice(start, end).join("\n").trim())) };
}

/** @type {Parser} */
function code(lines, start) {
  const [, indent = "", fence, language = ""] = FENCE.exec(lines[start] ?? "") ?? [];
  if (!fence) return undefined;
  const closes = (/** @type {string} */ line) =>
    line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const last = endOf(lines, start + 1, (line) => !closes(line));
  const build = () => {
    const text = lines
      .slice(start + 1, last)
      .map((line) => dedent(line, indent.length))
      .join("\n");
    return element("div", { className: "code" }, [
      element("header", {}, [language || "text", copyButton("Copy the code", text)]),
      element("pre", { tabIndex: 0 }, [element("code", {}, highlight(text, language))]),
    ]);
  };
  return { end: last + 1, build };
}

/** @type {Parser} */
function heading(lines, start) {
  const [, marks, text = ""] = HEADING.exec(lines[start] ?? "") ?? [];
  if (!marks) return undefined;
  const tag = /** @type {"h1"} */ (`h${marks.length}`);
  return { end: start + 1, build: () => element(tag, {}, inline(text.replace(/ #+$/, ""))) };
}

/** @type {Parser} */
function rule(lines, start) {
  return RULE.test(lines[start] ?? "") ? { end: start + 1, build: () => element("hr") } : undefined;
}

/** @type {Parser} */
function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inside = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start
    ? { end, build: () => element("blockquote", {}, nested(inside(), depth)) }
    : undefined;
}

/** @type {Parser} */
function list(lines, start, depth) {
  const [, margin, number] = ITEM.exec(lines[start] ?? "") ?? [];
  if (margin === undefined) return undefined;
  /** @type {string[][]} */
  const items = [];
  let end = start;
  for (let line = lines[end]; line !== undefined && !RULE.test(line); line = lines[end]) {
    const marker = ITEM.exec(line);
    if (!marker || !marker[2] !== !number) break;
    const width = marker[0].length;
    // Models indent what is under an item by two spaces, however wide its marker is.
    const next = endOf(
      lines,
      end + 1,
      (below) => isBlank(below) || /^\t/.test(below) || indentOf(below) >= margin.length + 2,
    );
    const below = lines
      .slice(end + 1, next)
      .map((text) => (text[0] === "\t" ? text.slice(1) : dedent(text, width)));
    items.push([
      line
        .slice(width)
        .replace(/^\[ \] /, "☐ ")
        .replace(/^\[x\] /i, "☑ "),
      ...below,
    ]);
    end = next;
  }
  const build = () => {
    const children = items.map((item) => element("li", {}, nested(item, depth)));
    return number
      ? element("ol", { start: Number(number) }, children)
      : element("ul", {}, children);
  };
  return { end, build };
}

/** @param {string} line */
function cells(line) {
  const inside = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inside.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** @type {Parser} */
function table(lines, start) {
  const [head = "", divider = ""] = lines.slice(start, start + 2);
  if (!head.includes("|") || !divider.includes("|")) return undefined;
  const columns = cells(divider);
  if (columns.length > MAX_COLUMNS || !columns.every((column) => ALIGNMENT.test(column)))
    return undefined;
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const sides = columns.map((column) =>
    !column.endsWith(":") ? "left" : column[0] === ":" ? "center" : "right",
  );
  const row = (/** @type {"th" | "td"} */ tag, /** @type {string} */ line) =>
    element(
      "tr",
      {},
      cells(line).map((text, at) => element(tag, { className: sides[at] ?? "left" }, inline(text))),
    );
  const build = () => {
    const body = element(
      "tbody",
      {},
      lines.slice(start + 2, end).map((line) => row("td", line)),
    );
    return element("div", { className: "table" }, [
      element("table", {}, [element("thead", {}, [row("th", head)]), body]),
    ]);
  };
  return { end, build };
}
