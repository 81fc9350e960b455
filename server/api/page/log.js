// Shows the chat's turns.

const views = new WeakMap();  // a turn's article, and a reply's MarkdownView
let isHeld = false, logHeight = 0;

// Follows the reply only for a reader who is at its end, and holds still under a pressed button.
function keepingPlace(change) {
  const log = $("log");
  const follows = isHeld || log.scrollHeight - log.scrollTop - Math.max(logHeight, log.clientHeight) < 4;
  change();
  isHeld = follows && Boolean(log.querySelector("button:active"));
  if (follows && !isHeld) scrollToEnd();
}

// Settings, a long draft or a phone's keyboard may take room from the log.
new ResizeObserver(() => keepingPlace(() => logHeight = $("log").clientHeight)).observe($("log"));

function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

function viewOf(turn) {
  if (!views.has(turn)) {
    const article = fromTemplate(turn.role), content = article.querySelector(".content");
    if (turn.role === "user") content.textContent = turn.content;
    views.set(turn, {article, markdown: turn.role === "assistant" && new MarkdownView(content)});
  }
  return views.get(turn);
}

function showAttempts(reply, article) {
  for (const text of reply.attempts?.slice(article.querySelectorAll(".attempt").length) ?? []) {
    const attempt = fromTemplate("attempt");
    attempt.querySelector("div").textContent = text;
    article.querySelector(".thought").before(attempt);
  }
}

function showReply(index) {
  const [question, reply] = turns.slice(index - 1, index + 1), isLast = index === turns.length - 1;
  const {article, markdown} = viewOf(reply), part = selector => article.querySelector(selector);
  const offer = (selector, isOffered, onclick) => Object.assign(part(selector), {hidden: !isOffered, onclick});
  const isOmitted = !isInHistory(reply) && (reply.isLeftOut || !isLast);
  for (const turn of [question, reply]) viewOf(turn).article.classList.toggle("omitted", Boolean(isOmitted));
  article.ariaBusy = Boolean(reply.isOpen);
  showAttempts(reply, article);
  part(".thought").hidden = !reply.reasoning;
  showText(part(".reasoning"), reply.reasoning);
  markdown.show(reply.content, reply.isOpen);
  showText(part(".note"), reply.error ?? reply.note);
  part(".note").classList.toggle("error", Boolean(reply.error));
  offer(".copy", reply.content && !reply.isOpen, event => copy(reply.content, event.target));
  offer(".shorten", isLast && reply.isContextFull && earlierReplies().length, retryWithLess);
  offer(".edit", isUnanswered(reply), () => addToDraft(question.content));
  offer(".retry", isLast && !reply.isOpen && (reply.error || !reply.content), () => answer(reply));
  offer(".include", reply.isLeftOut, () => putBack(reply));
}

const showLastReply = () => keepingPlace(() => showReply(turns.length - 1));

function showTurns() {
  const log = $("log"), articles = turns.map(turn => viewOf(turn).article);
  if (log.firstChild !== articles[0]) log.replaceChildren();
  log.append(...articles.slice(log.children.length));
  for (let index = turns.length - 1; index > 0; index -= 2) showReply(index);  // the latest is formatted first
}
