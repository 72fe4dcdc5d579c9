// A question, its reply, and the figures and buttons under them.

import { copy } from "./copy.js";
import { fromTemplate } from "./dom.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";

const figure = (value) => (value ? value.toFixed(1) : "–");

export class Turn {
  element = fromTemplate("turn").firstElementChild;
  reply = new Reply();
  request = null; // as sent, for the replay
  #view = new ReplyView(this.#part("reply"), this.reply);

  constructor(question, { onReplay, onRetry }) {
    this.question = question;
    this.element.ariaBusy = "true";
    this.#part("question").textContent = question;
    this.#part("note").textContent = "Reading the prompt…";
    this.#part("compare").onclick = () => onReplay(this);
    this.#part("retry").onclick = () => onRetry(this);
    this.#part("copy-reply").onclick = ({ target }) =>
      copy(target, this.reply.answer.text, this.#part("answer"));
  }

  get messages() {
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.reply.answer.text },
    ];
  }

  /** The reply as a screen reader should hear it. */
  get spoken() {
    return `${this.#part("answer").innerText} ${this.#part("note").textContent}`;
  }

  draw() {
    const { tokens, counts, speed, acceptance } = this.reply;
    if (!tokens) return;
    this.#view.draw();
    this.#part("note").textContent = "";
    this.#part("speed").textContent = figure(speed);
    this.#part("acceptance").textContent = figure(acceptance);
    for (const entry of this.#part("legend").children) {
      const count = counts[entry.dataset.source];
      entry.hidden = !count;
      entry.lastChild.textContent = count ?? "";
    }
  }

  finish(note, { canReplay }) {
    this.draw();
    this.element.ariaBusy = "false";
    this.#part("note").textContent = note;
    this.#part("actions").hidden = false;
    this.#part("retry").hidden = Boolean(this.reply.finishReason);
    this.#part("compare").hidden = !canReplay || this.reply.tokens < 2;
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }
}
