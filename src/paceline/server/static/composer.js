// The message box, with its send and stop buttons.

import { byId } from "./dom.js";
import { forThisTab } from "./storage.js";

export class Composer {
  #box = byId("message");
  #busy = false;

  constructor({ onSend, onStop }) {
    this.#write(forThisTab.get("message") ?? this.#box.value);
    this.#box.oninput = () => this.#changed();
    this.#box.onkeydown = (event) => {
      // A touch keyboard has no Shift+Enter, and an input method uses Enter to confirm.
      const newLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || event.isComposing || newLine) return;
      event.preventDefault();
      this.#box.form.requestSubmit();
    };
    this.#box.form.onsubmit = (event) => {
      event.preventDefault();
      const text = this.#box.value;
      if (this.#busy || !text.trim()) return;
      this.#write("");
      onSend(text);
    };
    byId("stop").onclick = onStop;
    document.addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) onStop();
    });
  }

  set busy(busy) {
    const [shown, hidden] = busy ? [byId("stop"), byId("send")] : [byId("send"), byId("stop")];
    const hadFocus = document.activeElement === hidden;
    this.#busy = busy;
    shown.hidden = false;
    hidden.hidden = true;
    if (hadFocus) shown.focus();
  }

  /** Give back a message that got no reply, ahead of anything typed since. */
  restore(text) {
    this.#write(this.#box.value ? `${text}\n\n${this.#box.value}` : text);
    this.focus();
  }

  focus() {
    this.#box.focus();
  }

  #write(text) {
    this.#box.value = text;
    this.#changed();
  }

  #changed() {
    forThisTab.set("message", this.#box.value);
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}
