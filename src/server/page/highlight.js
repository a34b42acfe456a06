// Colours code by what most languages share. It knows no grammar, only which comments a language has.

import { element } from "./dom.js";

const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default defer do done elif else enum
  except export extends false False fi finally fn for from func function if impl import in interface
  is lambda let loop match mod mut new nil None not null or package private pub public raise return
  self static struct switch then this throw trait true True try type use var void where while with
  yield SELECT FROM WHERE JOIN ON GROUP ORDER BY INSERT INTO VALUES UPDATE SET DELETE CREATE TABLE`.split(
    /\s+/,
  ),
);

/** @param {RegExp} comment @param {RegExp} single What single quotes may hold. */
function lexer(comment, single = /'(?:\\.|[^'\\\n])*'/) {
  const string = `"""[^]*?(?:"""|$)|"(?:\\\\.|[^"\\\\\\n])*"?|${single.source}`;
  return new RegExp(
    `(?<comment>${comment.source})|(?<string>${string})|(?<number>\\b\\d[\\w.]*)|\\w+`,
    "g",
  );
}

const SLASHES = /\/\/.*|\/\*[\s\S]*?(?:\*\/|$)/;
/** @type {[RegExp, RegExp][]} */
const LEXERS = [
  [
    /^(py|python|(ba|z)?sh|shell|ruby|rb|ya?ml|toml|r|perl|dockerfile|makefile)$/,
    lexer(/(?<!\S)#.*/),
  ],
  [/^(sql|lua|haskell)$/, lexer(/--.*/)],
  // A lone quote is a lifetime there.
  [/^(rs|rust)$/, lexer(SLASHES, /'(?:\\.|[^'\\])'/)],
  [
    /^([jt]sx?|(java|type)script|json|c|cpp|c\+\+|cs|csharp|java|kotlin|go|swift|php|css|zig|wgsl)$/,
    lexer(SLASHES),
  ],
];

/** @param {string} code @param {string} language */
export function highlight(code, language) {
  const [, tokens] = LEXERS.find(([names]) => names.test(language.toLowerCase())) ?? [];
  /** @type {(Node | string)[]} */
  const out = [];
  let end = 0;
  for (const { 0: text, index, groups = {} } of tokens ? code.matchAll(tokens) : []) {
    const word = KEYWORDS.has(text) ? "keyword" : code[index + text.length] === "(" && "call";
    const className = Object.keys(groups).find((name) => groups[name]) ?? word;
    if (!className) continue;
    out.push(code.slice(end, index), element("span", { className }, [text]));
    end = index + text.length;
  }
  out.push(code.slice(end));
  return out;
}
