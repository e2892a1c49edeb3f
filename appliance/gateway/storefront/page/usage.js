import { byId, element, fillTable, fillTabs } from "./dom.js";
import { brief, count, day, money } from "./format.js";

const DAYS = 30;
const DAY_MS = 86_400_000;
const COLOURS = 5;

const sum = (rows, value) => rows.reduce((total, row) => total + value(row), 0);
const colour = (rank) => `var(--series-${Math.min(rank, COLOURS - 1)})`;
const daysUpTo = (last) =>
  Array.from({ length: DAYS }, (_, at) => new Date(Date.parse(last) - (DAYS - 1 - at) * DAY_MS).toISOString().slice(0, 10));

export async function showUsage(session, currency) {
  // The server's clock says which day it is.
  const { end } = await session.call("GET", "/v1/usage?group_by=day");
  const days = daysUpTo(end);
  const usage = await session.call("GET", `/v1/usage?group_by=day,model&start=${days[0]}&end=${end}`);
  const whose = usage.scope === "key" ? "This key" : "All keys";
  byId("usage-scope").textContent = `${whose}, the last ${DAYS} days (UTC)`;

  const total = (model, field) => sum(usage.data.filter((row) => row.model === model), (row) => row[field]);
  const models = [...new Set(usage.data.map((row) => row.model))];
  models.sort((one, other) => total(other, "cost_nano") - total(one, "cost_nano"));
  const rows = models.map((model, rank) => {
    const swatch = element("span", "swatch");
    swatch.style.background = colour(rank);
    const counts = ["requests", "prompt_tokens", "completion_tokens"].map((field) => count(total(model, field)));
    return [element("span", "name", swatch, model), ...counts, money(total(model, "cost_nano"), currency)];
  });
  fillTable(byId("usage-rows"), rows, "No requests yet. Try the playground.");

  const measures = {
    Cost: { of: (row) => row.cost_nano, text: (nano) => money(nano, currency) },
    Tokens: { of: (row) => row.prompt_tokens + row.completion_tokens, text: brief },
    Requests: { of: (row) => row.requests, text: brief },
  };
  byId("chart").hidden = byId("usage-tabs").hidden = !rows.length;
  fillTabs(byId("usage-tabs"), Object.keys(measures), (name) => draw(name, measures[name], days, models, usage.data));
}

function draw(name, measure, days, models, rows) {
  const byDay = days.map((date) => rows.filter((row) => row.day === date && measure.of(row)));
  const top = roundedUp(Math.max(2, ...byDay.map((own) => sum(own, measure.of))));
  const bars = byDay.map((own, at) => {
    own.sort((one, other) => models.indexOf(one.model) - models.indexOf(other.model));
    const bar = element("div", "day", ...own.map((row) => {
      const part = element("div");
      part.style.height = `${(100 * measure.of(row)) / top}%`;
      part.style.background = colour(models.indexOf(row.model));
      return part;
    }));
    bar.title = [day(days[at]), ...own.map((row) => `${row.model}: ${measure.text(measure.of(row))}`)].join("\n");
    return bar;
  });
  const labels = (className, texts) => element("div", className, ...texts.map((text) => element("span", "", text)));
  byId("chart").setAttribute("aria-label", `${name} by day: ${measure.text(sum(rows, measure.of))} in all`);
  byId("chart").replaceChildren(
    labels("scale", [top, top / 2, 0].map(measure.text)),
    element("div", "bars", ...bars),
    labels("days", [days[0], days[DAYS / 2], days.at(-1)].map((date) => day(date))),
  );
}

function roundedUp(most) {
  const unit = 10 ** Math.floor(Math.log10(most));
  return [1, 2, 3, 4, 6, 8, 10].map((times) => times * unit).find((top) => top >= most);
}
