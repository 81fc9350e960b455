// Keeps chats in the browser. localStorage has an entry for each chat, which any tab may open.
// sessionStorage has this tab's own copy and the API key, so both last as long as the tab.

const PREFIX = "corelm-chat-";
const SHARED_ENTRY = "corelm";  // version 0.1.0 keeps its one chat here, and writes it from any tab

// The entry that this tab shows, and its JSON when this tab last read or wrote it.
let entry = {name: null, json: null, isOwn: false};

// The storage may be full, or turned off.
function tryStorage(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

const loadKey = () => tryStorage(() => sessionStorage.getItem("corelm-key")) ?? "";
const saveKey = key => tryStorage(() => sessionStorage.setItem("corelm-key", key));

// The latest comes first.
function savedChats() {
  const names = tryStorage(() => Object.keys(localStorage)) ?? [];
  return names
    .filter(name => name === SHARED_ENTRY || name.startsWith(PREFIX))
    .map(name => ({name, json: localStorage.getItem(name)}))
    .map(saved => ({savedAt: 0, ...tryStorage(() => JSON.parse(saved.json)), ...saved}))
    .filter(saved => saved.turns)
    .sort((a, b) => b.savedAt - a.savedAt);
}

// A tab that has written keeps its own version. One that has only looked gets the latest.
function entryAtStart() {
  const last = tryStorage(() => JSON.parse(sessionStorage.getItem("corelm-tab"))), chats = savedChats();
  return last?.isOwn ? last : chats.find(({name}) => name === last?.name) ?? chats[0] ?? {};
}

function setEntry({name = null, json = null, isOwn = false}) {
  entry = {name, json, isOwn};
  tryStorage(() => {
    sessionStorage.removeItem("corelm-tab");  // if the new copy does not fit, the old one must not stay
    sessionStorage.setItem("corelm-tab", JSON.stringify(entry));
  });
}

// If another tab has changed the entry, that version stays, and ours becomes a chat of its own.
// Returns whether the chat was saved.
function saveChat(chat) {
  const json = JSON.stringify({...chat, savedAt: Date.now()});
  return tryStorage(() => {
    const isUnchanged = entry.name && localStorage.getItem(entry.name) === entry.json;
    const isShared = entry.name === SHARED_ENTRY;
    const name = isUnchanged && !isShared ? entry.name : PREFIX + Math.random().toString(36).slice(2);
    localStorage.setItem(name, json);
    if (isUnchanged && isShared) localStorage.removeItem(SHARED_ENTRY);
    setEntry({name, json, isOwn: true});
    return true;
  });
}

// Returns the entry, which `restoreChat` takes.
function deleteChat(name) {
  const json = localStorage.getItem(name);
  localStorage.removeItem(name);
  return {name, json};
}

// Returns whether there was room for it.
function restoreChat({name, json}) {
  return tryStorage(() => {
    localStorage.setItem(name, json);
    return true;
  });
}
