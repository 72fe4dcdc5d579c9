// One side of a replay: it records a real run, and then shows it as it stood at any moment.

import { following, fromTemplate, throttled } from "./dom.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";

// The browser may share its cores with the model, so it draws next to nothing during a timed run.
const PROGRESS_MS = 1000;

export class Lane {
  element = fromTemplate("lane").firstElementChild;
  run = new Reply();
  #progress = this.element.querySelector("progress");
  #time = this.element.querySelector(".time");
  #text = this.element.querySelector(".reply");
  #recording = []; // each choice, with its seconds since the first token
  #played = 0;
  #shown;
  #view;

  constructor(title, expectedTokens) {
    this.element.querySelector("strong").textContent = title;
    this.element.ariaLabel = this.#progress.ariaLabel = title;
    this.#progress.max = expectedTokens;
    this.#time.textContent = "Waiting";
  }

  /** From the first token to the last, by the server's clock. */
  get seconds() {
    return this.run.speed && (this.run.tokens - 1) / this.run.speed;
  }

  async record(api, request, signal) {
    this.#time.textContent = "Running…";
    const progress = throttled(() => (this.#progress.value = this.run.tokens), PROGRESS_MS);
    await api
      .chat(request, signal, (choice, time) => {
        this.run.add(choice, time);
        this.#recording.push({ choice, seconds: this.run.seconds });
        progress.request();
      })
      .finally(progress.cancel);
    this.#progress.value = this.#progress.max = this.run.tokens;
    this.#time.textContent = "Recorded";
  }

  rewind() {
    this.#played = 0;
    this.#shown = new Reply();
    this.#view = new ReplyView(this.#text, this.#shown);
  }

  /** Move forward to `seconds` after the first token. */
  advance(seconds) {
    const over = seconds >= this.seconds;
    // Arrivals give the rhythm, and the server's clock the length.
    const arrived = over ? Infinity : (seconds / this.seconds) * this.run.seconds;
    while (this.#recording[this.#played]?.seconds <= arrived) {
      const step = this.#recording[this.#played++];
      this.#shown.add(step.choice, step.seconds);
    }
    following(this.#text, () => this.#view.draw());
    this.#progress.value = this.#shown.tokens;
    this.#time.textContent = over
      ? `${this.run.speed.toFixed(1)} tokens/s · ${this.seconds.toFixed(2)} s`
      : `${seconds.toFixed(1)} s`;
  }
}
