// Markdown within a block: code, emphasis and links. Searches are bounded, since a model that is
// stuck can write thousands of brackets or stars.

import { node } from "./nodes.js";

const SPECIAL = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|<?\bhttps?:\/\//g;
const LINK =
  /(!?\[)((?:[^[\]]|\[[^[\]]{0,200}\]){0,500})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y;
const ADDRESS =
  /<(https?:[^\s<>]{1,2000})>|https?:(?:[^\s<>()`]|\(\w{0,200}\)){0,2000}(?:[\w/=#]|\(\w{0,200}\))/y;
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const MAX_OPEN = 16;

/** The children that `Sourced` text stands for. */
export function parseInline(source, insideLink = false) {
  const special = new RegExp(SPECIAL);
  const output = [];
  const openers = []; // indices in `output` of the delimiters that wait for their match
  let done = 0;
  for (let match; (match = special.exec(source.text)); ) {
    const { 0: found, index } = match;
    output.push(source.slice(done, index));
    done = index + found.length;
    if ("*_~".includes(found[0])) {
      emphasise(source, index, done, output, openers);
    } else if (found[0] === "\\") {
      output.push(source.slice(index + 1, done));
    } else {
      const read = found[0] === "`" ? readCode : insideLink ? null : readLink;
      const span = read?.(source, index, found);
      output.push(span?.child ?? source.slice(index, done));
      special.lastIndex = done = span?.end ?? done;
    }
  }
  output.push(source.slice(done));
  return output;
}

function readCode(source, start, ticks) {
  const runs = /`+/g;
  runs.lastIndex = start + ticks.length;
  for (let run; (run = runs.exec(source.text)); ) {
    if (run[0] !== ticks) continue;
    const code = source.slice(start + ticks.length, run.index);
    const padded = code.text.length > 2 && code.text.startsWith(" ") && code.text.endsWith(" ");
    return { child: node("code", [padded ? code.slice(1, -1) : code]), end: runs.lastIndex };
  }
  return null;
}

function readLink(source, start, found) {
  const pattern = found.endsWith("[") ? LINK : ADDRESS;
  pattern.lastIndex = start;
  const match = pattern.exec(source.text);
  if (!match) return null;
  const end = pattern.lastIndex;
  let address, label;
  if (pattern === LINK) {
    const from = start + found.length;
    address = match[3];
    label = parseInline(source.slice(from, from + match[2].length), true);
    // Loading an image would send its address, and whatever the model put in it, to its host.
    if (found === "![") label.unshift("Image: ");
  } else {
    address = match[1] ?? match[0];
    label = [match[1] ? source.slice(start + 1, end - 1) : source.slice(start, end)];
  }
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!SAFE_PROTOCOLS.includes(url?.protocol)) return { child: source.slice(start, end), end };
  const attributes = { href: url.href, title: url.href, target: "_blank", rel: "noreferrer" };
  return { child: node("a", label, attributes), end };
}

/** Let a run of delimiters close what it can, and leave the rest of it waiting. */
function emphasise(source, start, end, output, openers) {
  let run = source.slice(start, end);
  const symbol = run.text[0];
  const [before, after] = [source.text[start - 1] ?? " ", source.text[end] ?? " "];
  const usable = symbol === "~" ? run.text.length === 2 : run.text.length <= 3;
  // snake_case and x**2 are not emphasis, but **bold** may sit in a script that has no spaces.
  const word = symbol === "_" ? /[\p{L}\p{N}]/u : /[a-z\d]/i;
  const closes = usable && before.trim() && !word.test(after);
  const opens = usable && after.trim() && !word.test(before);

  while (closes && run.text) {
    const depth = openers.findLastIndex((index) => output[index].text[0] === symbol);
    if (depth < 0) break;
    const at = openers[depth];
    const used = Math.min(2, run.text.length, output[at].text.length);
    const tag = symbol === "~" ? "del" : used === 2 ? "strong" : "em";
    output.push(node(tag, output.splice(at + 1)));
    output[at] = output[at].slice(used);
    openers.length = output[at].text ? depth + 1 : depth;
    run = run.slice(used);
  }
  if (opens && run.text) openers.push(output.length);
  if (openers.length > MAX_OPEN) openers.shift();
  output.push(run);
}
