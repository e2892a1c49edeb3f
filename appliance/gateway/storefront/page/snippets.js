// Model names hold only letters, digits and ._:/- so they need no escaping here.
import { root } from "./api.js";
import { byId, fillSelect, fillTabs } from "./dom.js";

const QUESTION = '[{"role": "user", "content": "What is the capital of France?"}]';

const curl = (route, body) => `curl ${root}/v1/${route} \\
  -H "Authorization: Bearer $API_KEY" \\
  -H "Content-Type: application/json" \\
  -d '${body}'`;

const PYTHON = `# pip install openai
import os
from openai import OpenAI

client = OpenAI(base_url="${root}/v1", api_key=os.environ["API_KEY"])`;

const JAVASCRIPT = `// npm install openai
import OpenAI from "openai";

const client = new OpenAI({ baseURL: "${root}/v1", apiKey: process.env.API_KEY });`;

const GENERATION = {
  curl: (model) => curl("chat/completions", `{
    "model": "${model}",
    "messages": ${QUESTION},
    "max_tokens": 100
  }`),
  Python: (model) => `${PYTHON}
stream = client.chat.completions.create(
    model="${model}",
    messages=${QUESTION},
    max_tokens=100,
    stream=True,
)
for chunk in stream:
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)`,
  JavaScript: (model) => `${JAVASCRIPT}
const stream = await client.chat.completions.create({
  model: "${model}",
  messages: ${QUESTION},
  max_tokens: 100,
  stream: true,
});
for await (const chunk of stream) process.stdout.write(chunk.choices[0]?.delta.content ?? "");`,
  Responses: (model) => `${PYTHON}
response = client.responses.create(
    model="${model}",
    input="What is the capital of France?",
    max_output_tokens=100,
)
print(response.output_text)`,
  Anthropic: (model) => `# pip install anthropic
import os
from anthropic import Anthropic

client = Anthropic(base_url="${root}", api_key=os.environ["API_KEY"])
message = client.messages.create(
    model="${model}",
    messages=${QUESTION},
    max_tokens=100,
)
print("".join(block.text for block in message.content if block.type == "text"))`,
};

const EMBEDDING = {
  curl: (model) => curl("embeddings", `{"model": "${model}", "input": "A cat sits."}`),
  Python: (model) => `${PYTHON}
answer = client.embeddings.create(model="${model}", input=["A cat sits."])
print(answer.data[0].embedding[:4])`,
  JavaScript: (model) => `${JAVASCRIPT}
const answer = await client.embeddings.create({ model: "${model}", input: ["A cat sits."] });
console.log(answer.data[0].embedding.slice(0, 4));`,
};

export function showSnippets(models) {
  const select = byId("snippet-model");
  const embedding = models.filter((model) => model.task === "embedding").map((model) => model.id);
  const names = [...new Set([...models.map((model) => model.id).filter((id) => !embedding.includes(id)), ...embedding])];
  fillSelect(select, names.length ? names : ["MODEL"]);
  select.onchange = () => {
    const snippets = embedding.includes(select.value) ? EMBEDDING : GENERATION;
    fillTabs(byId("snippet-tabs"), Object.keys(snippets), (client) => {
      byId("snippet").textContent = snippets[client](select.value);
    });
  };
  select.onchange();
}
