// The settings dialog. A blank field leaves the choice to the model.

import { forThisBrowser } from "./storage.js";

const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export class Settings {
  #fields;

  constructor(dialog) {
    const form = dialog.querySelector("form");
    this.#fields = form.elements;
    for (const field of form.querySelectorAll("[name]")) {
      field[property(field)] = forThisBrowser.get(field.name) ?? field[property(field)];
    }
    form.addEventListener("input", ({ target }) => {
      if (target.validity.valid) forThisBrowser.set(target.name, target[property(target)]);
      this.#applyColours();
    });
    this.#applyColours();
  }

  /** The request for a reply to `messages`. It names its seed, so that it can be run again. */
  request(model, messages) {
    const { system, temperature, maxTokens } = this.#fields;
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    return {
      model,
      messages: [...opening, ...messages],
      temperature: temperature.value ? temperature.valueAsNumber : undefined,
      max_tokens: maxTokens.value ? maxTokens.valueAsNumber : undefined,
      seed: Math.floor(Math.random() * 2 ** 31),
    };
  }

  #applyColours() {
    document.body.classList.toggle("unmarked", !this.#fields.colours.checked);
  }
}
