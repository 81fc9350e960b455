// Talks to the server. Each failure is an Error whose message is meant for the reader.

class ContextFullError extends Error {}

async function explain(response, key) {
  if (response.status === 401)
    return new Error(key ? "That API key is wrong. Correct it under Settings." : "Enter the server's API key under Settings.");
  const message = (await response.json().catch(() => null))?.error?.message;
  if (message?.includes("maximum context length") && !message.includes("max_tokens"))
    return new ContextFullError("This chat is too long for the model.");
  return new Error(message?.replace("max_tokens", "Most tokens") ?? `The server, or a proxy before it, answered with error ${response.status}.`);
}

async function send(path, key, options = {}) {
  const headers = {"Content-Type": "application/json", ...key && {Authorization: `Bearer ${key}`}};
  const response = await fetch(path, {headers, ...options}).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (!response.ok) throw await explain(response, key);
  return response;
}

async function* chunks(body, key, signal) {
  const response = await send("v1/chat/completions", key, {method: "POST", body: JSON.stringify(body), signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(() => ({done: true}))).done;) {
    const lines = (rest + read.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection broke before the reply ended.");
}
