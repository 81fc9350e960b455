// What the other scripts ask of the browser. index.html joins them all into one module.

const $ = id => document.getElementById(id);
const fromTemplate = id => $(id).content.firstElementChild.cloneNode(true);

// Changes only what differs, so that a selection or a pressed button survives a growing reply.
function patch(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data))
      old.appendData(node.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.nodeName !== "BUTTON") patch(old, [...node.childNodes]);  // it may say "Copied"
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

const showText = (parent, text) => patch(parent, [new Text(text)]);

async function copy(text, button) {
  let isCopied;
  if (navigator.clipboard) {
    isCopied = await navigator.clipboard.writeText(text).then(() => true, () => false);
  } else {  // a page from another host has no clipboard object, unless it came over HTTPS
    document.oncopy = event => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    isCopied = document.execCommand("copy");
    document.oncopy = null;
  }
  button.textContent = isCopied ? "Copied" : "The browser forbids copying";
  setTimeout(() => button.textContent = "Copy", 1500);
}

// A click may put another button under the pointer, which must not take a double click's second half.
let lastClicked = null;
addEventListener("click", event => {
  if (event.detail === 0) return;  // from the keyboard
  if (event.detail > 1 && event.target !== lastClicked) {
    event.preventDefault();
    event.stopPropagation();
  }
  lastClicked = event.target;
}, {capture: true});
