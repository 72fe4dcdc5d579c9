// Shows Markdown as it grows. Finished blocks are neither parsed nor touched again.

import { parseBlocks } from "./blocks.js";
import { patch } from "./nodes.js";

// A half-written line can still join the block before it: "2" is a paragraph, "2. " a list item.
const OPEN_BLOCKS = 2;

export class MarkdownView {
  #element;
  #length = 0; // of the text shown
  #settledLength = 0;
  #settledBlocks = 0;
  #open = [];

  constructor(element) {
    this.#element = element;
  }

  /** Show `Sourced` text, which must start with the text shown before. */
  show(source) {
    if (source.text.length === this.#length) return;
    this.#length = source.text.length;
    const lines = source.slice(this.#settledLength).lines();
    const parsed = parseBlocks(lines);
    const blocks = parsed.map(({ block }) => block);
    patch(this.#element, this.#open, blocks, this.#settledBlocks);
    const settled = Math.max(0, blocks.length - OPEN_BLOCKS);
    if (settled) this.#settledLength += lines[parsed[settled].line].start;
    this.#settledBlocks += settled;
    this.#open = blocks.slice(settled);
  }
}
