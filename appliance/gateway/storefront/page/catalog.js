import { byId, element, fillTable } from "./dom.js";
import { count, day, money } from "./format.js";

const CAPABILITIES = { schemas: "JSON schema" };

export function showCatalog(models, isOwn) {
  const currency = models.find((model) => model.price)?.price.currency;
  const whose = isOwn ? "Your prices" : "List prices";
  byId("price-note").textContent = currency ? `${whose}, in ${currency} per million tokens` : "";
  byId("simulated").hidden = !models.some((model) => model.simulated);
  const whenEmpty = isOwn ? "This key has no models." : "No model is public. Paste a key below to see yours.";
  fillTable(byId("catalog"), models.map(row), whenEmpty);
}

function row(model) {
  const { price } = model;
  const rate = (side) => (price ? money(price[`${side}_nano`], price.currency, true) : "not set");
  const embeds = model.task === "embedding";
  const about = element("div", "", element("div", "name", model.id), element("div", "tags", ...tags(model)));
  return [about, count(model.context_length), rate("input"), embeds ? "–" : rate("cached"), embeds ? "–" : rate("output")];
}

function* tags(model) {
  yield element("span", "tag", model.task === "embedding" ? "embeddings" : "chat");
  for (const name of model.capabilities) yield element("span", "tag plain", CAPABILITIES[name] ?? name);
  if (model.parent) yield element("span", "tag plain", `on ${model.parent}`);
  if (model.simulated) yield element("span", "tag warn", "simulated");
  if (model.disabled) yield element("span", "tag warn", "paused");
  if (model.sunset) yield element("span", "tag warn", `ends ${day(model.sunset, "numeric")}`);
}
