// Markdown within a paragraph: code, links and emphasis. HTML is text like any other.

import { element } from "./dom.js";

// Every repetition is bounded or cannot overlap the next, so hostile text costs linear time.
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^\n]{0,2000}?[^`\n])\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,1000})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]*")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()]|\([^\s<>()]*\)){0,2000}(?:[^\s<>().,;:!?'"*_~\]]|\([^\s<>()]*\)))/,
    /(?<run>\*+|_+|~~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const MAX_OPEN = 32;

/** @typedef {{mark: string, count: number, at: number}} Opener A run that is `out[at]` until closed. */

/** @param {string} text @returns {(Node | string)[]} */
export function inline(text) {
  /** @type {(Node | string)[]} */
  const out = [];
  /** @type {Opener[]} */
  const openers = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { escaped, code, label, target, bracketed, bare, run } = match.groups ?? {};
    out.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    const address = bracketed ?? bare;
    if (escaped) out.push(escaped);
    else if (code) out.push(element("code", {}, [code.replace(/^ (.+) $/, "$1")]));
    else if (target)
      out.push(link(target, label?.includes("://") ? [label] : inline(label || target)));
    else if (address) out.push(link(address, [address]));
    else if (run) emphasise(run, text[match.index - 1] ?? " ", text[end] ?? " ", out, openers);
  }
  out.push(text.slice(end));
  return out;
}

/**
 * An image is shown as a link too: loading it would tell its host what the model chose to.
 * @param {string} href
 * @param {(Node | string)[]} children
 */
function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span", {}, children);
  return element(
    "a",
    { href, title: href, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

/**
 * Closes what a run of marks can close, and leaves the rest of it open.
 * @param {string} run
 * @param {string} before
 * @param {string} after
 * @param {(Node | string)[]} out
 * @param {Opener[]} openers
 */
function emphasise(run, before, after, out, openers) {
  const mark = run.charAt(0);
  const isWord = (/** @type {string} */ character) => /[\p{L}\p{N}]/u.test(character);
  // Neither snake_case nor 2*3*4 is emphasis.
  const isInside =
    mark === "_" ? isWord(before) && isWord(after) : run === "*" && /\w\w/.test(before + after);
  const canClose = !isInside && /\S/.test(before) && (isWord(before) || !/\w/.test(after));
  let left = run.length;
  while (canClose && left > 0) {
    const index = openers.findLastIndex((opener) => opener.mark === mark);
    const opener = openers[index];
    if (!opener) break;
    const used = Math.min(2, left, opener.count);
    const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
    const node = element(tag, {}, out.splice(opener.at + 1));
    opener.count -= used;
    left -= used;
    out[opener.at] = mark.repeat(opener.count);
    out.push(node);
    openers.length = opener.count > 0 ? index + 1 : index;
  }
  if (left > 0 && left <= 3 && !isInside && /\S/.test(after) && openers.length < MAX_OPEN) {
    openers.push({ mark, count: left, at: out.length });
  }
  out.push(mark.repeat(left));
}
