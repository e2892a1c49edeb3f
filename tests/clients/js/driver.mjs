// Makes each call that a line of its input describes, and writes one line on what came of it.
import { createInterface } from "node:readline";
import OpenAI from "openai";

async function call({ url, key, route, body, mode }) {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: key, maxRetries: 0 });
  const api = route.split(".").reduce((outer, name) => outer[name], client);
  if (mode === "whole") {
    const { data, response } = await api.create(body).withResponse();
    return { answer: data, headers: Object.fromEntries(response.headers) };
  }
  if (mode === "helper") {
    const stream = api.stream(body);
    const final = route === "responses" ? stream.finalResponse() : stream.finalChatCompletion();
    return { answer: await final };
  }
  const events = [];
  for await (const event of await api.create({ ...body, stream: true })) {
    events.push(event);
    if (mode === "leave") break;
  }
  return { answer: events };
}

for await (const line of createInterface({ input: process.stdin })) {
  const result = await call(JSON.parse(line)).catch((error) => ({
    raised: error.constructor.name,
    status: error.status,
    code: error.code,
    message: error.message,
  }));
  console.log(JSON.stringify(result));
}
