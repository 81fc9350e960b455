// Finds which part of a request is too long for the model, by having the server count its tokens.

const MORE_CONTEXT = "or start the server with a larger --max-model-len.";

async function fits(messages, signal) {
  try {
    const {count, max_model_len} = await fetchJson("tokenize", {messages}, signal);
    return count < max_model_len;
  } catch (error) {
    if (error.status === 413 || error.param === "prompt") return false;  // too long even to count
    throw error;
  }
}

// `isContextFull` says that leaving out earlier turns would help.
async function blameOverflow(messages, signal) {
  const system = messages.filter(({role}) => role === "system"), question = messages.at(-1);
  if (!await fits([question], signal))
    return {error: `This message is too long for the model. Shorten it, ${MORE_CONTEXT}`};
  if (system.length && !await fits([...system, {role: "user", content: "."}], signal))
    return {error: `The system prompt is too long for the model. Shorten it under Settings, ${MORE_CONTEXT}`};
  if (system.length && !await fits([...system, question], signal))
    return {error: "Together, the system prompt and this message are too long for the model. " +
      `Shorten either, ${MORE_CONTEXT}`};
  if (messages.length === system.length + 1) return {};
  return {error: "This chat is too long for the model.", isContextFull: true};
}
