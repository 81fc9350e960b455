// The chat. `turns` is what the screen shows, what is saved, and what the next request sends.

const $ = id => document.getElementById(id);
const FIELDS = ["text", "system", "temperature", "top_p", "max_tokens", "thinking"];
const DOUBLE_CLICK_MS = 500, SAVE_EVERY_MS = 500;
let turns = [], running = null, startedAt = 0, savedAt = 0;

// The key is kept only as long as the tab.
function save() {
  savedAt = performance.now();
  const fields = Object.fromEntries(FIELDS.map(id => [id, $(id).value]));
  localStorage.setItem("corelm", JSON.stringify({turns, fields}));
  sessionStorage.setItem("corelm-key", $("key").value);
}

function restore() {
  const saved = JSON.parse(localStorage.getItem("corelm")) ?? {turns: [], fields: {}};
  for (const id of FIELDS) $(id).value = saved.fields[id] ?? "";
  $("key").value = sessionStorage.getItem("corelm-key") ?? "";
  turns = saved.turns;
  if (turns.at(-1)?.isOpen) fail(turns.at(-1), new Error("The page was closed before the reply ended."));
  showAll();
}

function show(turn, article) {
  const part = selector => article.querySelector(selector), isLast = turn === turns.at(-1);
  if (turn.role === "user") return part(".content").replaceChildren(turn.content);
  part("details").hidden = !turn.reasoning;
  part(".reasoning").append(turn.reasoning.slice(part(".reasoning").textContent.length));
  showMarkdown(part(".content"), turn.content);
  part(".note").textContent = turn.error ?? turn.note;
  part(".note").classList.toggle("error", Boolean(turn.error));
  part(".copy").hidden = turn.isOpen || !turn.content;
  part(".copy").onclick = event => copy(turn.content, event.target);
  part(".retry").hidden = !(isLast && turn.error && !turn.isContextFull);
  part(".retry").onclick = () => retry(0);
  part(".shorten").hidden = !(isLast && turn.isContextFull && turns.length > 2);
  part(".shorten").onclick = () => retry(2 * Math.ceil((turns.length - 2) / 4));
}

function showAll() {
  $("log").replaceChildren(...turns.map(turn => {
    const article = $("message").content.firstElementChild.cloneNode(true);
    article.className = turn.role;
    show(turn, article);
    return article;
  }));
  $("log").scrollTop = $("log").scrollHeight;
}

// It follows the reply only for a reader who is at its end.
function showLast() {
  const log = $("log"), follows = log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  show(turns.at(-1), log.lastChild);
  if (follows || turns.at(-1).error) log.scrollTop = log.scrollHeight;
}

function fail(reply, error) {
  reply.isOpen = false;
  reply.isContextFull = error instanceof ContextFullError;
  reply.error = reply.isContextFull && turns.length <= 2 ? "This message is too long for the model. Send a shorter one." : error.message;
}

function requestBody() {
  const system = $("system").value ? [{role: "system", content: $("system").value}] : [];
  const body = {
    messages: [...system, ...turns.slice(0, -1).map(({role, content}) => ({role, content}))],
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},
    reasoning_effort: $("thinking").value || null,
  };
  for (const name of ["temperature", "top_p", "max_tokens"])
    if ($(name).value) body[name] = Number($(name).value);
  return body;
}

async function receive(reply, signal) {
  let firstToken;
  for await (const {choices: [choice], usage} of chunks(requestBody(), $("key").value, signal)) {
    if (!choice) continue;
    firstToken ??= performance.now();
    reply.reasoning += choice.delta.reasoning ?? "";
    reply.content += choice.delta.content ?? "";
    const tokens = usage.completion_tokens, speed = (tokens - 1) * 1000 / (performance.now() - firstToken);
    reply.note = [
      `${tokens} tokens`, tokens > 1 && `${speed.toFixed(1)} tokens/s`, choice.finish_reason === "length" && "cut off",
    ].filter(Boolean).join(" · ");
    showLast();
    if (performance.now() - savedAt > SAVE_EVERY_MS) save();
  }
}

function setRunning(controller) {
  running = controller;
  startedAt = performance.now();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (!document.activeElement.closest("#settings")) $("text").focus({preventScroll: true});
}

async function answer() {
  const reply = {role: "assistant", content: "", reasoning: "", note: "Reading…", isOpen: true};
  turns.push(reply);
  showAll();
  setRunning(new AbortController());
  try {
    await receive(reply, running.signal);
  } catch (error) {
    running.signal.aborted ? reply.note += " · stopped" : fail(reply, error);
  }
  reply.isOpen = false;
  setRunning(null);
  if (turns.at(-1) === reply) showLast();
  save();
}

function retry(forgotten) {
  turns = turns.slice(forgotten, -1);
  answer();
}

$("form").onsubmit = event => {
  event.preventDefault();
  if (running || !$("text").value.trim()) return;
  // A question that got no answer at all leaves the screen, as it leaves the history.
  if (turns.at(-1)?.error && !turns.at(-1).content) turns.splice(-2);
  turns.push({role: "user", content: $("text").value});
  $("text").value = "";
  answer();
};

$("text").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};

// Stop appears under the pointer, where it would take the second half of a double click on Send.
$("stop").onclick = event => event.detail > 1 && performance.now() - startedAt < DOUBLE_CLICK_MS || running?.abort();

$("clear").onclick = () => {
  running?.abort();
  turns = [];
  showAll();
  save();
};

async function showModel() {
  try {
    $("model").textContent = (await (await send("v1/models", $("key").value)).json()).data[0].id;
  } catch (error) {
    $("model").textContent = error.message;
  }
}

$("key").onchange = showModel;
addEventListener("input", save);
addEventListener("beforeunload", save);
restore();
showModel();
