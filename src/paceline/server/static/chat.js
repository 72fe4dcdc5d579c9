// The conversation. It runs one job at a time, a reply or a replay, and a job that fails or is
// stopped gives back whatever the user typed.

import { Composer } from "./composer.js";
import { announce, byId, following, throttled } from "./dom.js";
import { hasDraft, showModel } from "./model.js";
import { Replay } from "./replay.js";
import { Turn } from "./turn.js";

// The browser may share its cores with the model: text is drawn this often, however fast it comes.
const FRAME_MS = 100;

export class Chat {
  #api;
  #settings;
  #turns = [];
  #job = null; // the running job's AbortController
  #scroller = byId("scroller");
  #composer = new Composer({ onSend: (text) => this.send(text), onStop: () => this.#job?.abort() });

  constructor(api, settings) {
    this.#api = api;
    this.#settings = settings;
  }

  async connect() {
    try {
      showModel(await this.#api.model());
    } catch (error) {
      byId("problem").textContent = error.message;
    }
  }

  clear() {
    this.#job?.abort();
    this.#turns = [];
    byId("turns").replaceChildren();
    byId("problem").textContent = "";
    this.#composer.focus();
  }

  async send(question) {
    const earlier = this.#turns.flatMap((turn) => turn.messages);
    const turn = new Turn(question, {
      onReplay: () => this.#replay(turn),
      onRetry: () => this.#retry(turn),
    });
    this.#turns.push(turn);
    byId("turns").append(turn.element);
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    announce("Waiting for the reply.");

    let model;
    const frames = throttled(() => following(this.#scroller, () => turn.draw()), FRAME_MS);
    const outcome = await this.#run(async (signal) => {
      model = await this.#api.model(signal); // the server may have restarted with another
      showModel(model);
      const messages = [...earlier, { role: "user", content: question }];
      turn.request = this.#settings.request(model.id, messages);
      await this.#api.chat(turn.request, signal, (choice, time) => {
        turn.reply.add(choice, time);
        frames.request();
      });
    });
    frames.cancel();

    if (!turn.element.isConnected) return; // a new chat has begun
    if (outcome !== "done" && !turn.reply.tokens) {
      this.#remove(turn);
      this.#composer.restore(question);
      return;
    }
    const note = noteFor(outcome, turn.reply);
    following(this.#scroller, () => turn.finish(note, { canReplay: hasDraft(model) }));
    announce(turn.spoken);
  }

  #retry(turn) {
    this.#remove(turn);
    this.#composer.focus();
    this.send(turn.question);
  }

  #remove(turn) {
    this.#turns = this.#turns.filter((other) => other !== turn);
    turn.element.remove();
  }

  async #replay(turn) {
    let recording = true;
    const close = () => {
      if (recording) this.#job.abort();
      replay.element.remove();
      turn.element.querySelector(".compare").focus();
    };
    const replay = new Replay(turn, { onClose: close });
    document.querySelector(".replay")?.remove(); // playing it would slow the timed runs
    turn.element.append(replay.element);
    replay.element.focus({ preventScroll: true });
    replay.element.scrollIntoView({ block: "nearest" });
    const outcome = await this.#run((signal) => replay.run(this.#api, signal));
    recording = false;
    if (outcome !== "done") close();
  }

  /** Run a job, and resolve to "done", "stopped" or "failed". */
  async #run(job) {
    const controller = new AbortController();
    this.#setJob(controller);
    byId("problem").textContent = "";
    try {
      await job(controller.signal);
      return "done";
    } catch (error) {
      if (controller.signal.aborted) return "stopped";
      following(this.#scroller, () => (byId("problem").textContent = error.message));
      controller.abort();
      return "failed";
    } finally {
      this.#setJob(null);
    }
  }

  #setJob(controller) {
    this.#job = controller;
    this.#composer.busy = Boolean(controller);
    for (const button of document.querySelectorAll(".compare, .retry")) {
      button.disabled = Boolean(controller);
    }
  }
}

function noteFor(outcome, reply) {
  if (outcome === "stopped") return "Stopped.";
  if (outcome === "failed") return "This reply was cut off.";
  return reply.finishReason === "length" ? "The reply reached the token limit." : "";
}
