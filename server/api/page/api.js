// Talks to the server. Each failure is an Error that tells the reader its cause, and what to do.

const SETTING_NAMES = {temperature: "Temperature", top_p: "Top p", max_tokens: "Most tokens"};

class TooLongError extends Error {}

const apiKey = () => $("key").value.trim();

function keyError() {
  if (!apiKey()) return new Error("Enter the server's API key under Settings.");
  const [odd] = apiKey().match(/[^ -~]/u) ?? [];
  if (!odd) return new Error("That API key is wrong. Correct it under Settings.");
  const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return new Error(
    `That API key is wrong. It holds the character ${odd} (U+${code}), which may have come with pasting. ` +
    "Correct it under Settings.");
}

function explain(status, {message, param}) {
  if (status === 401) return keyError();
  if (message && Object.hasOwn(SETTING_NAMES, param))
    return new Error(`${message.replace(param, SETTING_NAMES[param])}. Change it under Settings.`);
  if (message?.includes("maximum context length")) return new TooLongError(message);
  return new Error(message ??
    `The server, or a proxy before it, answered with error ${status}. Look at its log, then retry.`);
}

async function send(path, body, signal) {
  if (/\p{Cc}/u.test(apiKey())) throw keyError();
  // A header is bytes, and the server compares them with its key's UTF-8.
  const key = Array.from(new TextEncoder().encode(apiKey()), byte => String.fromCharCode(byte)).join("");
  const headers = {"Content-Type": "application/json", ...key && {Authorization: `Bearer ${key}`}};
  const request = {method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal};
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached. Start it again, or check your connection; then retry.");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error ?? {};
  throw Object.assign(explain(response.status, error), {status: response.status, param: error.param});
}

const fetchJson = async (path, body, signal) => (await send(path, body, signal)).json();

async function* chunks(body, signal) {
  const response = await send("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(() => ({done: true}))).done;) {
    const lines = (rest + read.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      signal.throwIfAborted();
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw explain(chunk.error.code, chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection broke before the reply ended. Check that the server runs, then retry.");
}
