// Markdown's blocks. A reader takes the `Sourced` lines and an index, and returns its block with
// the index after it, or null. Indentation is read leniently, as models write it.

import { parseInline } from "./inline.js";
import { node } from "./nodes.js";
import { Sourced } from "./sourced.js";

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const ALIGNMENT = /^(:?)-+(:?)$/;
const MAX_DEPTH = 12; // deeper quotes and lists stay text
const MAX_COLUMNS = 64;

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

/** The blocks of `lines`, each with the index of its first line. */
export function parseBlocks(lines, depth = 0) {
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    let found;
    for (const read of READERS) found ??= read(lines, at, depth);
    blocks.push({ block: found.block, line: at });
    at = found.next;
  }
  return blocks;
}

const nested = (lines, depth) => parseBlocks(lines, depth + 1).map(({ block }) => block);
const isBlank = (line) => !line.text.trim();
const indentOf = (line) => line.text.length - line.text.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

/** The first index from `at` on that fails `test`. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function startsBlock(lines, at) {
  const patterns = [FENCE, HEADING, RULE, QUOTE, ITEM];
  return patterns.some((pattern) => pattern.test(lines[at].text)) || alignments(lines, at);
}

function readCode(lines, at) {
  const match = FENCE.exec(lines[at].text);
  if (!match) return null;
  const [opening, indent, fence] = match;
  const language = lines[at].text.slice(opening.length).trim();
  const closing = new RegExp(`^\\s{0,${indent.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line.text));
  // An element for each line lets the browser lay out only the last one as the block grows.
  const rows = lines
    .slice(at + 1, end)
    .map((line) => node("span", [dedent(line, indent.length), "\n"], { class: "line" }));
  const copy = { type: "button", class: "copy-code", "aria-label": "Copy the code" };
  const bar = node("div", [node("span", [language]), node("button", ["Copy"], copy)]);
  const code = node("pre", [node("code", rows)], { tabindex: "0" });
  return { block: node("div", [bar, code], { class: "code" }), next: end + 1 };
}

function readHeading(lines, at) {
  const match = HEADING.exec(lines[at].text);
  if (!match) return null;
  const level = Math.min(6, match[1].length + 2); // the page's own headings come above
  const title = parseInline(lines[at].slice(match[0].length).trim());
  return { block: node(`h${level}`, title, { dir: "auto" }), next: at + 1 };
}

function readRule(lines, at) {
  return RULE.test(lines[at].text) ? { block: node("hr"), next: at + 1 } : null;
}

function readQuote(lines, at, depth) {
  const next = skip(lines, at, (line) => QUOTE.test(line.text));
  if (next === at || depth >= MAX_DEPTH) return null;
  const inner = lines.slice(at, next).map((line) => line.slice(QUOTE.exec(line.text)[0].length));
  return { block: node("blockquote", nested(inner, depth)), next };
}

function readList(lines, at, depth) {
  const first = ITEM.exec(lines[at].text);
  if (!first || depth >= MAX_DEPTH) return null;
  const items = [];
  let next = at;
  while (next < lines.length && !RULE.test(lines[next].text)) {
    const match = ITEM.exec(lines[next].text);
    if (!match || !match[2] !== !first[2]) break;
    const [marker, indent] = match;
    const end = skip(lines, next + 1, (line, index) => {
      if (isBlank(line) || indentOf(line) >= indent.length + 2) return true;
      return !isBlank(lines[index - 1]) && !startsBlock(lines, index);
    });
    const rest = lines.slice(next + 1, end).map((line) => dedent(line, marker.length));
    items.push(node("li", nested([lines[next].slice(marker.length), ...rest], depth)));
    next = end;
  }
  return { block: first[2] ? node("ol", items, { start: first[2] }) : node("ul", items), next };
}

function cells(line) {
  const row = line.trim();
  const bars = Array.from(row.text.matchAll(/(?<!\\)\|/g), ({ index }) => index);
  if (bars.at(-1) !== row.text.length - 1) bars.push(row.text.length);
  if (bars[0] !== 0) bars.unshift(-1);
  return bars.slice(1).map((end, index) => row.slice(bars[index] + 1, end).trim());
}

/** Each column's alignment, if a table starts here. */
function alignments(lines, at) {
  if (!lines[at].text.includes("|") || !lines[at + 1]?.text.includes("|")) return null;
  const rules = cells(lines[at + 1]).map((cell) => ALIGNMENT.exec(cell.text));
  if (!rules.length || rules.length > MAX_COLUMNS || rules.includes(null)) return null;
  if (rules.length !== cells(lines[at]).length) return null;
  return rules.map(([, left, right]) => (right ? (left ? "centre" : "right") : "left"));
}

function readTable(lines, at) {
  const columns = alignments(lines, at);
  if (!columns) return null;
  const row = (line, tag) => {
    const texts = cells(line);
    // A row with too many cells keeps them: dropping text would hide part of the reply.
    while (texts.length < columns.length) texts.push(new Sourced());
    const cell = (text, index) => node(tag, parseInline(text), { class: columns[index] ?? "left" });
    return node("tr", texts.map(cell));
  };
  const next = skip(lines, at + 2, (line) => line.text.includes("|"));
  const body = lines.slice(at + 2, next).map((line) => row(line, "td"));
  const table = node("table", [node("thead", [row(lines[at], "th")]), node("tbody", body)]);
  return { block: node("div", [table], { class: "table", tabindex: "0" }), next };
}

function readParagraph(lines, at) {
  const next = skip(lines, at + 1, (line, index) => !isBlank(line) && !startsBlock(lines, index));
  const text = Sourced.joinLines(lines.slice(at, next));
  return { block: node("p", parseInline(text), { dir: "auto" }), next };
}
