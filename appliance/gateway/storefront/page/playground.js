import { byId, element, fillSelect, reporting } from "./dom.js";
import { count, money } from "./format.js";

let history = [];
let running = null;

/** `afterAnswer` is called once a request has been billed. */
export function showPlayground(session, models, currency, afterAnswer) {
  const chats = models.filter((model) => model.task !== "embedding" && !model.disabled);
  const select = byId("play-model");
  const canThink = () => chats.find((model) => model.id === select.value)?.capabilities.includes("reasoning");
  byId("playground").hidden = !chats.length;
  fillSelect(select, chats.map((model) => model.id));
  select.onchange = () => (byId("play-think-label").hidden = !canThink());
  select.onchange();

  byId("play").onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    const request = {
      model: select.value,
      max_tokens: byId("play-tokens").valueAsNumber,
      ...(canThink() && { reasoning_effort: byId("play-think").checked ? "medium" : "none" }),
    };
    setRunning(new AbortController());
    await reporting("play-error", () => converse(session, request, currency));
    setRunning(null);
    afterAnswer();
  };
}

export function clearPlayground() {
  running?.abort();
  history = [];
  for (const id of ["turns", "play-error"]) byId(id).replaceChildren();
}

async function converse(session, request, currency) {
  const earlier = history;
  const question = { role: "user", content: byId("prompt").value };
  const [thought, text, footnote] = ["thought", "text", "muted small"].map((kind) => element("div", kind));
  const shown = [element("div", "turn user", element("div", "text", question.content)), element("div", "turn", thought, text, footnote)];
  const turns = byId("turns");
  turns.append(...shown);
  turns.scrollTop = turns.scrollHeight;
  byId("prompt").value = "";
  footnote.textContent = "Waiting…";

  const body = { ...request, messages: [...earlier, question], stream: true, stream_options: { include_usage: true } };
  let ending = "";
  try {
    for await (const chunk of session.stream("/v1/chat/completions", body, running.signal)) {
      const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      const [choice] = chunk.choices;
      thought.append(choice?.delta.reasoning ?? choice?.delta.reasoning_content ?? "");
      text.append(choice?.delta.content ?? "");
      if (choice?.finish_reason === "length") ending = " · cut at max tokens";
      footnote.textContent = chunk.usage ? bill(chunk.usage, currency) + ending : "";
      if (following) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    footnote.textContent = error.name === "AbortError" ? "Stopped" : "Incomplete";
    throw error;
  } finally {
    if (thought.textContent || text.textContent) {
      earlier.push(question, { role: "assistant", content: text.textContent });
    } else if (earlier === history) {
      // Nothing came, so the message goes back to be sent again.
      for (const turn of shown) turn.remove();
      byId("prompt").value ||= question.content;
    }
  }
}

function bill(usage, currency) {
  const cached = usage.prompt_tokens_details?.cached_tokens;
  const input = `${count(usage.prompt_tokens)} in${cached ? ` (${count(cached)} cached)` : ""}`;
  return `${input} · ${count(usage.completion_tokens)} out · ${money(usage.cost_nano, currency)}`;
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clearPlayground);
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("play").requestSubmit();
  }
});
