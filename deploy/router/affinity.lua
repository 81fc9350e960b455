-- What haproxy.cfg needs to keep a conversation on the replica that has its prefix cached.

local json = require("cjson.safe")

local PROMPT_BYTES = 1024 -- a raw prompt has no turns, so its start stands for them
-- A move costs a whole prefill, so a replica may be this much busier than the least busy one.
local LOAD_FACTOR, LOAD_MARGIN = 1.5, 4

local function as_table(value)
  return type(value) == "table" and value or {}
end

local function as_text(value)
  return type(value) == "string" and value or ""
end

-- Only the text: from turn to turn, clients move cache_control, and turn strings into parts.
local function text_of(content)
  local texts = { as_text(content) }
  for _, part in ipairs(as_table(content)) do
    table.insert(texts, as_text(as_table(part).text))
  end
  return table.concat(texts)
end

-- The text up to the first reply to the user, which every later turn repeats.
local function opening_of(messages)
  local texts, user_spoke = { as_text(messages) }, false
  for _, message in ipairs(as_table(messages)) do
    local is_user = as_table(message).role == "user"
    if user_spoke and not is_user then
      break
    end
    user_spoke = is_user
    table.insert(texts, text_of(as_table(message).content))
  end
  return table.concat(texts)
end

-- If the body is a turn of a conversation, sets txn.conversation to a hash that its turns share.
-- Keys and salts are in it, so that a tenant's requests do not follow another tenant's prompts.
core.register_action("identify_conversation", { "http-req" }, function(txn)
  local body = as_table(json.decode(txn.sf:req_body()))
  local prompt = as_text(body.prompt):sub(1, PROMPT_BYTES)
  local opening = opening_of(body.messages or body.input) .. prompt
  if opening ~= "" then
    local bearer, key = txn.sf:req_fhdr("authorization"), txn.sf:req_fhdr("x-api-key")
    local identity = table.concat({ bearer, key, as_text(body.cache_salt), opening }, "\n")
    txn:set_var("txn.conversation", txn.c:hex(txn.c:sha1(identity)))
  end
end)

-- Whether the replica whose id is in txn.replica has far more open requests than another.
core.register_fetches("is_overloaded", function(txn)
  local own_name = "replica" .. tostring(txn:get_var("txn.replica"))
  local own, least = 0, math.huge
  for name in pairs(core.backends.conversations.servers) do
    if txn.f:srv_is_up(name) == 1 then
      local open = txn.f:srv_conn(name)
      least = math.min(least, open)
      if name == own_name then
        own = open
      end
    end
  end
  return own >= LOAD_FACTOR * least + LOAD_MARGIN
end)
