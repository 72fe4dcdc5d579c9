// A reply's text: the reasoning, folded away, and then the answer.

import { fromTemplate } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export class ReplyView {
  #reply;
  #fold;
  #reasoning;
  #answer;

  constructor(element, reply) {
    element.replaceChildren(fromTemplate("reply"));
    this.#reply = reply;
    this.#fold = element.querySelector("details");
    this.#reasoning = new MarkdownView(this.#fold.querySelector(".prose"));
    this.#answer = new MarkdownView(element.querySelector(".answer"));
    this.#fold.addEventListener("toggle", () => this.draw());
  }

  draw() {
    if (this.#fold.hidden && this.#reply.reasoning.text.trim()) this.#fold.hidden = false;
    if (this.#fold.open) this.#reasoning.show(this.#reply.reasoning);
    this.#answer.show(this.#reply.answer);
  }
}
