// The copy buttons.

import { announce } from "./dom.js";

/** Copy `text`. Plain HTTP to another machine has no clipboard, so there `element` is selected. */
export async function copy(button, text, element) {
  let outcome = "Copied";
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    getSelection().selectAllChildren(element);
    outcome = "Selected: now copy it";
  }
  announce(outcome);
  button.firstChild.data = outcome;
  setTimeout(() => (button.firstChild.data = "Copy"), 2000);
}

/** Serve the buttons of every code block that `root` will ever hold. */
export function copyCodeIn(root) {
  root.addEventListener("click", ({ target }) => {
    if (!target.matches(".copy-code")) return;
    const code = target.closest(".code").querySelector("code");
    copy(target, code.textContent.slice(0, -1), code);
  });
}
