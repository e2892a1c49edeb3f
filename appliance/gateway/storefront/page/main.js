import { root, Session } from "./api.js";
import { showCatalog } from "./catalog.js";
import { byId, copy, element, reporting } from "./dom.js";
import { money } from "./format.js";
import { clearKeys, showKeys } from "./keys.js";
import { clearPlayground, showPlayground } from "./playground.js";
import { showSnippets } from "./snippets.js";
import { showUsage } from "./usage.js";

let session = null;
let publicModels = [];

function showModels(models) {
  showCatalog(models, Boolean(session));
  showSnippets(models);
}

function setSession(next) {
  session?.close();
  session = next;
  byId("key").value = "";
  byId("sign-in").hidden = Boolean(session);
  for (const part of document.querySelectorAll(".signed-in")) part.hidden = !session;
}

async function signIn(opened) {
  const { data: models } = await opened.call("GET", "/v1/models");
  const { key, currency } = await showMoney(opened);
  setSession(opened);
  showModels(models);
  byId("key-label").textContent = `Using ${key.label}`;
  showPlayground(opened, models, currency, () => reporting("account-error", () => showMoney(opened)));
  await showKeys(opened, key, currency);
}

function signOut() {
  setSession(null);
  clearKeys();
  clearPlayground();
  byId("prompt").value = "";
  for (const id of ["figures", "chart", "usage-rows", "key-label", "account-error"]) byId(id).replaceChildren();
  showModels(publicModels);
}

async function showMoney(opened) {
  const { data: funds } = await opened.call("GET", "/v1/credits");
  const { data: key } = await opened.call("GET", "/v1/key");
  const figures = [
    ["Balance", funds.balance_nano],
    funds.available_nano !== funds.balance_nano && ["Available", funds.available_nano],
    funds.arrears_nano && ["Owed", funds.arrears_nano],
    ["This key, today", key.usage_daily_nano],
    ["This key, this month", key.usage_monthly_nano],
    key.limit_nano === null ? ["Account, all time", funds.total_usage_nano] : ["Left of this key's limit", key.limit_remaining_nano],
  ];
  byId("figures").replaceChildren(...figures.filter(Boolean).map(([label, nano]) => {
    const amount = element("dd", "", money(nano, funds.currency));
    amount.title = money(nano, funds.currency, true);
    return element("div", "", element("dt", "", label), amount);
  }));
  await showUsage(opened, funds.currency);
  return { key, currency: funds.currency };
}

async function showStorefront() {
  const { name, contact, data } = await new Session("").call("GET", "/v1/catalog");
  byId("name").textContent = name;
  byId("contact").textContent = contact ? `For a key or credit: ${contact}` : "";
  document.title = `${name}: models and prices`;
  publicModels = data;
  if (!session) showModels(data);
}

byId("base-url").textContent = `${root}/v1`;
byId("forget").addEventListener("click", signOut);
// A page that is left may be kept whole for the Back button.
addEventListener("pagehide", signOut);
byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const submit = event.target.querySelector("button");
  submit.disabled = true;
  await reporting("account-error", () => signIn(new Session(byId("key").value.trim())));
  submit.disabled = false;
});
for (const trigger of document.querySelectorAll("[data-copies]")) {
  trigger.addEventListener("click", () => copy(byId(trigger.dataset.copies), trigger));
}
reporting("catalog-error", showStorefront);
