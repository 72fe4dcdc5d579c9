// What the page says about the model that is being served: an entry of /v1/models.

import { byId } from "./dom.js";

export const hasDraft = (model) => Boolean(model.draft) && model.draft !== "none";

export function showModel(model) {
  const name = model.id.split("/").findLast(Boolean);
  document.title = `${name} · Paceline`;
  byId("model").textContent = [name, model.weight_format, model.device].join(" · ");
  byId("details").textContent = [
    `Model: ${model.id}`,
    `Draft: ${hasDraft(model) ? model.draft : "none"}`,
    `Context: ${model.max_model_len.toLocaleString("en")} tokens`,
  ].join("\n");
}
