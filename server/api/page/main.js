// Connects the controls, and opens the tab's chat.

const DOUBLE_CLICK_MS = 500;
let sendsFrom = 0;

function setRunning(controller) {
  if (document.activeElement.matches("#send, #stop, .retry, .shorten")) $("text").focus({preventScroll: true});
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("notice").hidden = $("unreachable").hidden = true;
  // Send takes Stop's place, where a click that was meant for Stop would send the draft.
  sendsFrom = $("text").value ? performance.now() + DOUBLE_CLICK_MS : 0;
}

function sendDraft() {
  const draft = $("text").value;
  if (running || !draft.trim()) return;
  $("text").value = "";
  ask(draft);
}

async function showModel() {
  try {
    $("model").textContent = (await fetchJson("v1/models")).data[0].id;
    $("unreachable").hidden = true;
    keepingPlace(showTurns);  // without the key, they were plain text
  } catch (error) {
    Object.assign($("unreachable"), {textContent: error.message, hidden: false});
  }
}

$("form").onsubmit = event => {
  event.preventDefault();
  if (performance.now() >= sendsFrom) sendDraft();
};

$("text").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendDraft();
};

$("stop").onclick = stop;
$("clear").onclick = newChat;
$("chats").ontoggle = showChats;
$("key").oninput = () => saveKey($("key").value);
$("key").onchange = showModel;
for (const id of FIELDS) $(id).oninput = save;
addEventListener("storage", () => $("chats").open && showChats());
addEventListener("pagehide", () => running && save());

$("key").value = loadKey();
openChat(entryAtStart());
showModel();
