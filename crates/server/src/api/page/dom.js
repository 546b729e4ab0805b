// Text from the model or the server reaches the page only as text nodes.

const byIds = ids => ids.split(" ").map(id => document.getElementById(id));
const element = (tag, textContent, className = "") => Object.assign(document.createElement(tag), {textContent, className});
const whole = number => Math.round(number).toLocaleString("en");

// Makes `parent` hold `nodes`, each a string or a {tag, children, value}. It changes only what differs, so that a
// selection survives while a reply grows.
function sync(parent, nodes) {
  let old = parent.firstChild;
  for (const node of nodes) {
    const isText = typeof node === "string";
    if (old?.nodeName.toLowerCase() !== (isText ? "#text" : node.tag)) {
      const fresh = isText ? new Text() : document.createElement(node.tag);
      if (old) old.replaceWith(fresh);
      else parent.append(fresh);
      old = fresh;
    }
    if (!isText) sync(old, node.children);
    else if (!node.startsWith(old.data)) old.data = node;
    else if (node.length > old.length) old.appendData(node.slice(old.length));
    if (node.value !== undefined && old.getAttribute("value") !== node.value) old.setAttribute("value", node.value);
    old = old.nextSibling;
  }
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

