// The open chat. `turns` holds questions and replies by turns, and none is ever removed.

const FIELDS = ["text", "system", "temperature", "top_p", "max_tokens", "thinking"];
const SAVE_EVERY_MS = 500;
let turns = [], running = null, savedAt = 0;

const fieldValues = () => Object.fromEntries(FIELDS.map(id => [id, $(id).value]));
const isUnanswered = reply => reply.error && !reply.content;
const isInHistory = reply => !reply.isLeftOut && !isUnanswered(reply);
const earlierReplies = () => turns.slice(0, -1).filter(turn => turn.role === "assistant" && isInHistory(turn));

function save() {
  savedAt = performance.now();
  $("unsaved").hidden = Boolean(saveChat({turns, fields: fieldValues()}));
  if ($("chats").open && !running) showChats();
}

// An entry without JSON is a new chat, which starts with the given fields.
function openChat(saved, fields = {}) {
  stop();
  setEntry(saved);
  const chat = JSON.parse(entry.json) ?? {turns: [], fields};
  for (const id of FIELDS) $(id).value = chat.fields[id] ?? "";
  turns = chat.turns;
  if (turns.at(-1)?.isOpen) Object.assign(turns.at(-1), {
    isOpen: false, error: "The page was closed before the reply ended, or another tab is receiving it.",
  });
  showTurns();
  scrollToEnd();
}

function requestBody() {
  const system = $("system").value ? [{role: "system", content: $("system").value}] : [];
  const history = earlierReplies().flatMap(reply => [turns[turns.indexOf(reply) - 1], reply]);
  const body = {
    messages: [...system, ...history, turns.at(-2)].map(({role, content}) => ({role, content})),
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},
    reasoning_effort: $("thinking").value || null,
  };
  for (const name of Object.keys(SETTING_NAMES))
    if ($(name).value) body[name] = Number($(name).value);
  return body;
}

function setAttemptAside(reply) {
  const text = [reply.reasoning, reply.content].filter(Boolean).join("\n\n");
  if (text) Object.assign(reply, {attempts: [...reply.attempts ?? [], text], reasoning: "", content: ""});
}

async function receive(reply, body, signal) {
  let firstToken;
  for await (const {choices: [choice], usage} of chunks(body, signal)) {
    const tokens = usage?.completion_tokens;
    if (!choice || !tokens) continue;
    if (!firstToken) setAttemptAside(reply);
    firstToken ??= performance.now();
    reply.reasoning += choice.delta.reasoning ?? "";
    reply.content += choice.delta.content ?? "";
    const speed = (tokens - 1) * 1000 / (performance.now() - firstToken);
    const limit = tokens === body.max_tokens ? "Most tokens, under Settings" : "the server's limit on length";
    reply.note = [
      tokens > 1 ? `${tokens} tokens · ${speed.toFixed(1)} tokens/s` : "1 token",
      choice.finish_reason === "length" && `cut off by ${limit}`,
    ].filter(Boolean).join(" · ");
    showLastReply();
    if (performance.now() - savedAt > SAVE_EVERY_MS) save();
  }
}

// Fills the last turn. After a failure, it can be called again.
async function answer(reply) {
  const body = requestBody(), controller = new AbortController(), {signal} = controller;
  Object.assign(reply, {note: "Reading…", isOpen: true, error: undefined, isContextFull: false});
  setRunning(controller);
  showTurns();
  scrollToEnd();
  save();
  let outcome = {};
  try {
    await receive(reply, body, signal);
  } catch (error) {
    const isTooLong = error instanceof TooLongError || error.status === 413;
    const blame = isTooLong && await blameOverflow(body.messages, signal).catch(() => {});
    outcome = {error: error.message, ...blame};
  }
  if (!signal.aborted) finish(outcome);
}

function finish(outcome) {
  Object.assign(turns.at(-1), {isOpen: false}, outcome);
  setRunning(null);
  showLastReply();
  save();
  if (outcome.error) scrollToEnd();
  else if (!$("model").textContent) showModel();
}

function stop() {
  if (!running) return;
  running.abort();
  const {note} = turns.at(-1);
  finish({note: note === "Reading…" ? "stopped" : `${note} · stopped`});
}

function ask(content) {
  turns.push({role: "user", content}, {role: "assistant", content: "", reasoning: ""});
  answer(turns.at(-1));
}

function retryWithLess() {
  const replies = earlierReplies();
  for (const reply of replies.slice(0, Math.ceil(replies.length / 2))) reply.isLeftOut = true;
  answer(turns.at(-1));
}

function putBack(reply) {
  reply.isLeftOut = false;
  showTurns();
  save();
}

function addToDraft(text) {
  if (!$("text").value.includes(text)) $("text").value = [$("text").value, text].filter(Boolean).join("\n\n");
  $("text").focus();
  save();
}
