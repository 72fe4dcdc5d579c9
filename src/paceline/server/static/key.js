// The API key: asked for when the server wants it, and only ever sent in a header.

import { forThisTab } from "./storage.js";

export class ApiKey {
  #dialog;
  #key = forThisTab.get("key");

  constructor(dialog) {
    this.#dialog = dialog;
  }

  get headers() {
    return this.#key ? { Authorization: `Bearer ${this.#key}` } : {};
  }

  /** Ask for the key, and resolve to whether one was given. */
  async ask() {
    const dialog = this.#dialog;
    const input = dialog.querySelector("input");
    dialog.querySelector(".problem").textContent = this.#key ? "The server refused that key." : "";
    dialog.returnValue = input.value = "";
    dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
    if (dialog.returnValue !== "use") return false;
    this.#key = input.value.trim();
    forThisTab.set("key", this.#key);
    return true;
  }
}
