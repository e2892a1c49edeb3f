// Calls to the gateway that served this page. The key lives in a `Session` and nowhere else.

export const root = new URL("..", import.meta.url).href.replace(/\/$/, "");

export class Session {
  #headers;
  #closing = new AbortController();

  constructor(key) {
    if (/[^\x21-\x7e]/.test(key)) throw new Error("That is not an API key. Paste the key alone.");
    this.#headers = key ? { Authorization: `Bearer ${key}` } : {};
  }

  /** Ends its open calls, so that no late answer is drawn. */
  close() {
    this.#closing.abort();
    this.#headers = {};
  }

  async call(method, path, body) {
    return (await this.#fetch(method, path, body, this.#closing.signal)).json();
  }

  /** The chunks of a streamed answer. Throws unless it ends as a whole one does. */
  async *stream(path, body, stop) {
    const response = await this.#fetch("POST", path, body, AbortSignal.any([stop, this.#closing.signal]));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read; !(read = await reader.read().catch(broken)).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line.trim() === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice(6));
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
      }
    }
    throw new Error("The answer was cut short. Try again.");
  }

  async #fetch(method, path, body, signal) {
    const response = await fetch(root + path, {
      method,
      headers: body ? { ...this.#headers, "Content-Type": "application/json" } : this.#headers,
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal,
    }).catch(broken);
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
  }
}

function broken(error) {
  throw error.name === "AbortError" ? error : new Error("The connection to the server failed. Try again.");
}
