// Runs a reply again with the draft and without it, and then plays both runs side by side. The
// runs take turns, since together they would share a batch and neither would show its own speed.

import { announce, fromTemplate } from "./dom.js";
import { Lane } from "./lane.js";

const FRAME_MS = 50;

export class Replay {
  element = fromTemplate("replay").firstElementChild;
  #verdict = this.element.querySelector(".verdict");
  #button = this.element.querySelector(".play");
  #request;
  #lanes;
  #timer = null;

  constructor({ request, reply }, { onClose }) {
    // A reply that was stopped is run as far as it got.
    this.#request = reply.finishReason ? request : { ...request, max_tokens: reply.tokens };
    this.#lanes = ["With the draft", "Without it"].map((title) => new Lane(title, reply.tokens));
    this.element.querySelector(".lanes").append(...this.#lanes.map((lane) => lane.element));
    this.element.querySelector(".close").onclick = onClose;
    this.#button.onclick = () => (this.#timer ? this.#skipToEnd() : this.#play());
  }

  async run(api, signal) {
    const [drafted, plain] = this.#lanes;
    this.#say("Timing a run with the draft…");
    await drafted.record(api, this.#request, signal);
    this.#say("Timing a run without it…");
    await plain.record(api, { ...this.#request, speculate: false }, signal);
    this.#button.hidden = false;
    this.#play();
    if (matchMedia("(prefers-reduced-motion: reduce)").matches) this.#skipToEnd();
  }

  #play() {
    const start = performance.now();
    const length = Math.max(...this.#lanes.map((lane) => lane.seconds));
    for (const lane of this.#lanes) lane.rewind();
    this.#say("Playing both runs at their real speed…");
    this.#button.textContent = "Skip to the end";
    this.#timer = setInterval(() => {
      const seconds = (performance.now() - start) / 1000;
      if (seconds >= length || !this.element.isConnected) return this.#skipToEnd();
      for (const lane of this.#lanes) lane.advance(seconds);
    }, FRAME_MS);
  }

  #skipToEnd() {
    clearInterval(this.#timer);
    this.#timer = null;
    if (!this.element.isConnected) return;
    for (const lane of this.#lanes) lane.advance(Infinity);
    this.#button.textContent = "Play again";

    const [drafted, plain] = this.#lanes.map((lane) => lane.run);
    const same = ["reasoning", "answer"].every((part) => drafted[part].text === plain[part].text);
    const headline = document.createElement("strong");
    headline.textContent =
      drafted.speed && plain.speed
        ? `${(drafted.speed / plain.speed).toFixed(2)}× the speed with the draft.`
        : "Too short to time.";
    this.#say(headline, same ? " The two texts are identical." : " The two texts differ.");
  }

  #say(...parts) {
    this.#verdict.replaceChildren(...parts);
    announce(this.#verdict.textContent);
  }
}
