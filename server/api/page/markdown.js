// Shows a reply, which the server formats. What it has not formatted yet, or cannot, is plain text.

const LEAST_PAUSE_MS = 250, PAUSE_AFTER_FAILURE_MS = 5000;
const CPU_SHARE = 0.02;  // of one of the server's cores, for formatting a reply while it grows
const MAY_BE_MARKUP = /[^\p{L}\p{N} ,.']/u;
const LAST_BLOCK = ":is(ul, ol, li, blockquote, p, figure, pre, h1, h2, h3, h4, h5, h6):last-child";

// One request at a time, so that opening a long chat does not fill the server's queue.
let formatting = Promise.resolve();

function fetchHtml(text) {
  const result = formatting.then(() => fetchJson("markdown", {text}));
  formatting = result.catch(() => {});
  return result;
}

function nodesOf(html) {
  const {content} = Object.assign(document.createElement("template"), {innerHTML: html});
  for (const link of content.querySelectorAll("a"))
    Object.assign(link, {title: link.href, target: "_blank", rel: "noreferrer"});
  for (const pre of content.querySelectorAll("pre")) {
    const figure = fromTemplate("code"), code = pre.firstChild;
    figure.querySelector("span").textContent = code.dataset.info ?? "";
    code.textContent = code.textContent.replace(/\n$/, "");
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return [...content.children];
}

class MarkdownView {
  #node;
  #text = "";
  #formatted = "";  // the start of the text that is shown as HTML
  #isRefused = false;  // the text is beyond the server's limits
  #isGrowing = false;
  #isBusy = false;
  #endPause = () => {};
  #restOfLine = Object.assign(document.createElement("span"), {className: "plain"});
  #laterLines = Object.assign(document.createElement("div"), {className: "plain"});

  constructor(node) {
    this.#node = node;
    node.onclick = ({target}) => {
      if (target.matches("button")) copy(target.closest("figure").querySelector("code").textContent, target);
    };
  }

  show(text, isGrowing) {
    if (!text.startsWith(this.#text)) {
      [this.#formatted, this.#isRefused] = ["", false];
      this.#node.replaceChildren();
    }
    [this.#text, this.#isGrowing] = [text, isGrowing];
    this.#showRest();
    if (!isGrowing) this.#endPause();
    if (!this.#isBusy) this.#keepFormatting();
  }

  get #rest() {
    return this.#text.slice(this.#formatted.length);
  }

  // The rest of the line goes on inside the last block, and so does all the rest of a code block.
  #showRest() {
    const block = this.#restOfLine.isConnected && this.#restOfLine.parentNode, rest = this.#rest;
    const lineEnd = !block ? 0 : block.matches("pre") ? rest.length : rest.search(/\n|$/);
    const isFirst = !this.#restOfLine.previousSibling?.textContent;  // as after a fence's opening line
    showText(this.#restOfLine, rest.slice(isFirst && rest.startsWith("\n") ? 1 : 0, lineEnd));
    showText(this.#laterLines, rest.slice(lineEnd).replace(/^\n+/, ""));
    if (!this.#laterLines.textContent) this.#laterLines.remove();
    else if (!this.#laterLines.parentNode) this.#node.append(this.#laterLines);
  }

  #showHtml(text, html) {
    this.#formatted = text;
    this.#restOfLine.remove();
    this.#laterLines.remove();
    patch(this.#node, nodesOf(html));
    let block = this.#node;
    while (block.lastElementChild?.matches(LAST_BLOCK)) block = block.lastElementChild;
    if (block !== this.#node) block.append(this.#restOfLine);
    this.#showRest();
  }

  async #keepFormatting() {
    this.#isBusy = true;
    while (!this.#isRefused && (this.#isGrowing ? MAY_BE_MARKUP : /\S/).test(this.#rest)) {
      const text = this.#text.trimEnd(), wasGrowing = this.#isGrowing;
      if (text === this.#formatted) break;
      let pause = PAUSE_AFTER_FAILURE_MS;
      try {
        const {html, cpu_seconds} = await fetchHtml(text);
        if (this.#text.startsWith(text)) keepingPlace(() => this.#showHtml(text, html));
        pause = Math.max(LEAST_PAUSE_MS, 1000 * cpu_seconds / CPU_SHARE);
      } catch (error) {
        if (error.param === "text" && this.#text.startsWith(text)) this.#isRefused = true;
        if (!wasGrowing) break;
      }
      if (this.#isGrowing) await new Promise(resolve => setTimeout(this.#endPause = resolve, pause));
    }
    this.#isBusy = false;
  }
}
