import { button, byId, element, fillTable, reporting } from "./dom.js";
import { day, money } from "./format.js";

export async function showKeys(session, own, currency) {
  byId("keys-locked").hidden = own.is_management_key;
  byId("keys-open").hidden = !own.is_management_key;
  if (!own.is_management_key) return;

  async function list() {
    const keys = [];
    for (let more = true; more; ) {
      const after = keys.length ? `?after=${encodeURIComponent(keys.at(-1).id)}` : "";
      const page = await session.call("GET", `/v1/keys${after}`);
      keys.push(...page.data);
      more = page.has_more;
    }
    keys.sort((one, other) => Boolean(one.revoked_at) - Boolean(other.revoked_at));
    fillTable(byId("key-rows"), keys.map(row), "");
  }

  function row(key) {
    const expired = key.expires_at && Date.parse(key.expires_at) <= Date.now();
    const until = key.expires_at ? `active until ${day(key.expires_at, "numeric")}` : "active";
    const ended = key.revoked_at ? "revoked" : expired && "expired";
    const name = element("div", "", key.name ?? "Unnamed", key.id === own.id ? " (this key)" : "");
    const limit = key.limit_nano === null ? "none" : money(key.limit_nano, currency) + (key.limit_reset ? " a month" : "");
    return [
      element("div", "", name, element("code", "muted small", key.id)),
      element("span", ended ? "tag plain" : "tag", ended || until),
      day(key.created_at, "numeric"),
      limit,
      ended ? "" : element("div", "row end", button("Revoke", "danger", () => revoke(key))),
    ];
  }

  function revoke(key) {
    const which = key.id === own.id ? "the key that you are using now" : key.label;
    if (!confirm(`Revoke ${which}, and any keys that it made? This cannot be undone.`)) return;
    reporting("keys-error", async () => {
      await session.call("DELETE", `/v1/keys/${encodeURIComponent(key.id)}`);
      byId("made").hidden = true;
      if (key.id === own.id) byId("forget").click();
      else await list();
    });
  }

  byId("new-key").onsubmit = async (event) => {
    event.preventDefault();
    const { target: form, submitter } = event;
    submitter.disabled = true;
    await reporting("keys-error", async () => {
      const made = await session.call("POST", "/v1/keys", termsOf(form.elements));
      byId("made-key").textContent = made.key;
      byId("made").hidden = false;
      form.reset();
      await list();
    });
    submitter.disabled = false;
  };
  await reporting("keys-error", list);
}

export function clearKeys() {
  byId("new-key").onsubmit = null;
  byId("made").hidden = true;
  for (const id of ["made-key", "key-rows"]) byId(id).replaceChildren();
}

function termsOf({ label, limit, expires }) {
  return {
    name: label.value.trim() || undefined,
    ...(limit.value && { limit: limit.value, limit_reset: "monthly" }),
    ...(expires.value && { expires_at: `${expires.value}T23:59:59Z` }),
  };
}
