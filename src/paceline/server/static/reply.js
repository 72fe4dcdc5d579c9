// One reply as it arrives: its text, who guessed it, and its figures.

import { Sourced } from "./sourced.js";

export class Reply {
  reasoning = new Sourced();
  answer = new Sourced();
  tokens = 0;
  counts = {}; // tokens by source
  seconds = 0; // from the first token to the latest
  finishReason = null;
  stats = null;
  #unclaimed = new Sourced(); // tokens' text that no delta has delivered yet
  #first = null; // when the first tokens came, and how many they were

  /** Take a streamed choice that arrived at `time`, in seconds. */
  add(choice, time) {
    for (const { text, source } of choice.tokens ?? []) {
      this.#unclaimed = this.#unclaimed.concat(Sourced.from(text, source));
      this.counts[source] = (this.counts[source] ?? 0) + 1;
      this.tokens++;
    }
    if (this.tokens) {
      this.#first ??= { time, tokens: this.tokens };
      this.seconds = time - this.#first.time;
    }
    const { reasoning, content } = choice.delta ?? {};
    if (reasoning) this.reasoning = this.reasoning.concat(this.#claim(reasoning));
    if (content) this.answer = this.answer.concat(this.#claim(content));
    this.finishReason = choice.finish_reason ?? this.finishReason;
    this.stats = choice.stats ?? this.stats;
  }

  /** Tokens a second after the first: the server's figure, once there is one. */
  get speed() {
    if (this.stats) return this.stats.tokens_per_second;
    return this.seconds && (this.tokens - this.#first.tokens) / this.seconds;
  }

  /** Tokens a pass. Each pass ends with a token of the model's own, as the prompt's did. */
  get acceptance() {
    if (this.stats) return this.stats.acceptance_length;
    return this.counts.target > 1 ? (this.tokens - 1) / (this.counts.target - 1) : 0;
  }

  /** Find a delta among the tokens, which also spell markers such as <think>, and may be ahead. */
  #claim(text) {
    const pending = this.#unclaimed;
    const atEnd = !pending.text.startsWith(text) && pending.text.endsWith(text);
    const start = atEnd ? pending.text.length - text.length : pending.text.indexOf(text);
    if (start < 0) {
      this.#unclaimed = new Sourced();
      return new Sourced(text);
    }
    this.#unclaimed = pending.slice(start + text.length);
    return pending.slice(start, start + text.length);
  }
}
