// Talks to the server, and puts its failures into plain words. Paths are relative, so that the
// page also works under a proxy's prefix.

const UNREACHABLE = "The server cannot be reached. Check that it is still running, and try again.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";

export class Api {
  #key;

  constructor(key) {
    this.#key = key;
  }

  async model(signal) {
    const response = await this.#fetch("v1/models", { signal });
    return (await response.json()).data[0];
  }

  /** Stream a reply, calling `onChoice` with each choice and the time of its arrival in seconds. */
  async chat(request, signal, onChoice) {
    const response = await this.#fetch("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ ...request, stream: true, return_token_sources: true }),
      signal,
    });
    let finished = false;
    for await (const data of events(response)) {
      if (data === "[DONE]") continue;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(`The server could not finish the reply. ${error.message}`);
      if (!choices.length) continue;
      finished ||= Boolean(choices[0].finish_reason);
      onChoice(choices[0], performance.now() / 1000);
    }
    if (!finished) throw new Error(CUT_OFF);
  }

  async #fetch(path, options) {
    for (;;) {
      const headers = { ...options.headers, ...this.#key.headers };
      const response = await fetch(path, { ...options, headers }).catch(failWith(UNREACHABLE));
      if (response.ok) return response;
      if (response.status !== 401 || !(await this.#key.ask())) {
        throw new Error(await explain(response));
      }
    }
  }
}

const failWith = (message) => (cause) => Promise.reject(new Error(message, { cause }));

/** The data of each server-sent event. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failWith(CUT_OFF));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
  }
}

async function explain(response) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error; // a proxy may answer in HTML
  const detail = error?.message ?? `Its status was ${status}.`;
  if (status === 401) return "This server needs an API key. Send a message to enter it.";
  if (status === 429) return "The server is busy with other requests. Try again in a moment.";
  if (status === 413 || error?.code === "context_length_exceeded") {
    return `This is too long for the model. Shorten your message, or start a new chat.\n${detail}`;
  }
  if (status >= 500) return `The server could not answer. ${detail}`;
  return `The server refused the request. ${detail}`;
}
