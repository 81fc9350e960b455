// The list of saved chats. Starting or deleting one can be undone.

function offerUndo(message, undo) {
  $("notice").hidden = false;
  $("notice").firstChild.textContent = message;
  $("undo").onclick = () => {
    $("notice").hidden = true;
    undo();
    showChats();
  };
}

const isSaved = () => $("unsaved").hidden;

function reopen(left) {
  openChat(left);
  save();
}

function newChat() {
  if (!turns.length) return;
  stop();
  const left = isSaved() ? entry : {json: JSON.stringify({turns, fields: fieldValues()})};
  offerUndo(`The last chat is ${isSaved() ? "kept under Chats" : "not saved"}.`, () => reopen(left));
  openChat({}, fieldValues());
  save();
}

function removeChat(name) {
  const isShown = name === entry.name;
  if (isShown) openChat({}, {...fieldValues(), text: "", system: ""});
  const deleted = deleteChat(name);
  if (!isSaved()) save();
  showChats();
  offerUndo("The chat is deleted.", () => {
    if (!restoreChat(deleted) || isShown) reopen(deleted);
  });
}

const titleOf = ({turns, fields}) => (turns[0]?.content || fields.text || fields.system || "").slice(0, 200);

function showChats() {
  $("saved").replaceChildren(...savedChats().filter(titleOf).map(saved => {
    const row = fromTemplate("saved-chat"), [open, time, remove] = row.children;
    open.textContent = titleOf(saved);
    open.ariaCurrent = saved.name === entry.name;
    open.onclick = () => {
      $("chats").open = false;
      const latest = savedChats().find(({name}) => name === saved.name) ?? saved;
      if (latest.json !== entry.json) openChat(latest);
    };
    if (saved.savedAt)
      time.textContent = new Date(saved.savedAt).toLocaleString([], {dateStyle: "short", timeStyle: "short"});
    remove.onclick = () => removeChat(saved.name);
    return row;
  }));
}
