// Descriptions of DOM nodes, and bringing the DOM into line with them. Strings only ever become
// text nodes, so no text can become markup. Nodes that have not changed are left alone, which
// keeps a selection, the focus and most of the layout while a reply grows.

import { Sourced } from "./sourced.js";

/** Describe an element. A child is a description, a string or `Sourced` text. */
export function node(tag, children = [], attributes = {}) {
  return { tag, attributes, children: children.flatMap(marked) };
}

function marked(child) {
  if (!(child instanceof Sourced)) return child;
  return child
    .runs()
    .map(({ text, source }) => (source ? node("span", [text], { class: source }) : text));
}

/** Turn the children of `parent` from `start` on, which `before` describes, into `after`. */
export function patch(parent, before, after, start = 0) {
  let child = parent.childNodes[start];
  after.forEach((wanted, index) => {
    if (!child) return parent.append(create(wanted));
    const next = child.nextSibling;
    update(child, before[index], wanted);
    child = next;
  });
  for (let surplus = before.length - after.length; surplus > 0; surplus--) {
    parent.lastChild.remove();
  }
}

function update(current, before, after) {
  if (before === after) return;
  if (typeof before === "string" && typeof after === "string") {
    if (after.startsWith(before)) current.appendData(after.slice(before.length));
    else current.data = after;
  } else if (before.tag === after.tag && sameAttributes(before.attributes, after.attributes)) {
    patch(current, before.children, after.children);
  } else {
    current.replaceWith(create(after));
  }
}

function sameAttributes(a, b) {
  const names = Object.keys(a);
  return names.length === Object.keys(b).length && names.every((name) => a[name] === b[name]);
}

function create(description) {
  if (typeof description === "string") return document.createTextNode(description);
  const element = document.createElement(description.tag);
  for (const [name, value] of Object.entries(description.attributes)) {
    element.setAttribute(name, value);
  }
  for (const child of description.children) element.append(create(child));
  return element;
}
