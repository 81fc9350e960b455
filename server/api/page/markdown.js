// Renders the common part of Markdown. It only ever makes text nodes of its input, so markup stays text.

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {  // a page from another host has no clipboard object, unless it came over HTTPS
    document.addEventListener("copy", event => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, {once: true});
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => button.textContent = "Copy", 1500);
}

const SPAN = /(`[^`\n]+`|\*\*[^*\n]+\*\*|(?<![\w*])\*[^\s*][^*\n]*\*|\[[^[\]\n]+\]\(https?:\/\/[^\s()]+\))/;

function span(text) {
  if (text.startsWith("`")) return element("code", text.slice(1, -1));
  if (text.startsWith("**")) return element("strong", ...inline(text.slice(2, -2)));
  if (text.startsWith("*")) return element("em", text.slice(1, -1));
  const [label, href] = text.slice(1, -1).split("](");
  return Object.assign(element("a", label), {href, title: href, target: "_blank", rel: "noreferrer"});
}

function inline(text) {
  return text.split(SPAN).map((part, index) => index % 2 ? span(part) : part);
}

const FENCE = /^\s*(`{3,})/, HEADING = /^#{1,6} /, ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)]) +/, QUOTE = /^> ?/;

function takeWhile(lines, belongs) {
  const end = lines.findIndex(line => !belongs(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function codeBlock(lines) {
  const opening = lines.shift(), [, fence] = opening.match(FENCE), indent = opening.indexOf("`");
  const code = takeWhile(lines, line => !line.trim().startsWith(fence))
    .map(line => line.slice(Math.min(indent, line.search(/\S|$/)))).join("\n");
  lines.shift();
  const button = element("button", "Copy");
  button.onclick = () => copy(code, button);
  return element("figure", element("pre", element("code", code)), button);
}

function list(lines) {
  const [, number] = lines[0].match(ITEM), indent = lines[0].search(/\S/);
  const node = Object.assign(element(number ? "ol" : "ul"), {start: number});
  while (ITEM.test(lines[0] ?? "") && lines[0].search(/\S/) === indent) {
    const text = lines.shift().replace(ITEM, "");
    const nested = takeWhile(lines, line => !line.trim() || line.search(/\S/) > indent);
    node.append(element("li", ...inline(text), ...blocks(nested)));
  }
  return node;
}

function block(lines) {
  const [first] = lines;
  if (FENCE.test(first)) return codeBlock(lines);
  if (ITEM.test(first)) return list(lines);
  if (HEADING.test(first)) return element("h3", ...inline(lines.shift().replace(HEADING, "")));
  if (QUOTE.test(first))
    return element("blockquote", ...blocks(takeWhile(lines, line => QUOTE.test(line)).map(line => line.replace(QUOTE, ""))));
  const isPlain = line => line.trim() && ![FENCE, ITEM, HEADING, QUOTE].some(start => start.test(line));
  return element("p", ...inline(takeWhile(lines, isPlain).join("\n")));
}

function blocks(lines) {
  const nodes = [];
  while (lines.length) lines[0].trim() ? nodes.push(block(lines)) : lines.shift();
  return nodes;
}

// Blocks that are unchanged stay in place, so that a selection survives a growing reply.
function showMarkdown(parent, text) {
  const nodes = blocks(text.split(/\r?\n/));
  const kept = nodes.findIndex((node, index) => !node.isEqualNode(parent.children[index] ?? null));
  if (kept < 0 && nodes.length === parent.children.length) return;
  while (parent.children.length > Math.max(kept, 0)) parent.lastChild.remove();
  parent.append(...nodes.slice(Math.max(kept, 0)));
}
