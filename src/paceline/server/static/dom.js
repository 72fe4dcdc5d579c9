// Small things that every view needs.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.cloneNode(true);

/** Have a screen reader say something. Streamed text is not read out, as it would never pause. */
export function announce(text) {
  byId("announcer").textContent = text;
}

/** Make a change, and stay at the end of `scroller` unless the reader has scrolled away. */
export function following(scroller, change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** Call `draw` at most every `milliseconds`, however often `request` is called. */
export function throttled(draw, milliseconds) {
  let timer = null;
  const cancel = () => {
    clearTimeout(timer);
    timer = null;
  };
  const run = () => {
    cancel();
    if (!document.hidden) draw();
  };
  return { request: () => (timer ??= setTimeout(run, milliseconds)), cancel };
}
