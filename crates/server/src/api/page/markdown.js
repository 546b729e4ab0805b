// The Markdown that models write most, as nodes for `sync`. Links, images and HTML stay as they were written.

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/, HEADING = /^#{1,6} +/, RULE = /^(?:-{3,}|\*{3,}|_{3,}) *$/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/, TABLE_RULE = /^ *\|[ :|]*-[-:| ]*$/;
const MAX_LIST_DEPTH = 8;

const node = (tag, children, value) => ({tag, children, value});
const indent = line => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indent(line)));

function spans(text) {
  const pieces = text.split(/(`[^`\n]+`|(?<![\w*])\*\*[^\s*][^*\n]*\*\*)/);
  const span = piece => piece[0] === "`" ? node("code", [piece.slice(1, -1)]) : node("strong", spans(piece.slice(2, -2)));
  return pieces.map((piece, index) => index % 2 ? span(piece) : piece).filter(Boolean);
}

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return node("tr", cells.map(cell => node(tag, spans(cell.trim().replaceAll("\\|", "|")))));
}

function blocks(lines, depth = 0) {
  const nodes = [];
  let next = 0, match;
  // The lines that follow, for as long as they belong to the block.
  function take(belongs) {
    const start = next;
    while (next < lines.length && belongs(lines[next], next)) next++;
    return lines.slice(start, next);
  }
  const startsTable = index => /^ *\|/.test(lines[index]) && TABLE_RULE.test(lines[index + 1] ?? "");
  const isProse = (line, index) => line.trim() && !startsTable(index) && ![FENCE, HEADING, RULE, ITEM].some(it => it.test(line));

  while (next < lines.length) {
    const line = lines[next++];
    if (!line.trim()) continue;
    if (match = FENCE.exec(line)) {
      const [, margin, fence] = match;
      const code = take(line => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
      next++;
      nodes.push(node("pre", [code.map(line => dedent(line, margin.length)).join("\n")]));
    } else if (HEADING.test(line)) {
      nodes.push(node("h3", spans(line.replace(HEADING, ""))));
    } else if (RULE.test(line)) {
      nodes.push(node("hr", []));
    } else if (startsTable(next - 1)) {
      next++;
      nodes.push(node("table", [tableRow(line, "th"), ...take(line => /^ *\|/.test(line)).map(line => tableRow(line, "td"))]));
    } else if (depth < MAX_LIST_DEPTH && (match = ITEM.exec(line))) {
      const [marker, margin, number] = match, tag = number ? "ol" : "ul";
      const rest = take(line => !line.trim() || indent(line) > margin.length).map(line => dedent(line, marker.length));
      if (nodes.at(-1)?.tag !== tag) nodes.push(node(tag, []));
      nodes.at(-1).children.push(node("li", blocks([line.slice(marker.length), ...rest], depth + 1), number));
    } else {
      nodes.push(node("p", spans([line, ...take(isProse)].join("\n"))));
    }
  }
  return nodes;
}

const markdown = text => blocks(text.split(/\r?\n/));

