// The model, the key, the live load and the kernel plan.

const [model, unlock, key, keyFault, load, plan, fallbacks] = byIds("model unlock key key-fault load plan fallbacks");

// The model's entry in /v1/models, if the server has given it.
let card = null;

async function showModel() {
  try {
    [card] = (await (await call("v1/models", {signal: AbortSignal.timeout(5000)})).json()).data;
  } catch (error) {
    [card, model.textContent] = [null, ""];
    throw error;
  }
  sync(model, [`${card.id} · context of ${whole(card.max_model_len)} tokens`]);
  [unlock.hidden, keyFault.textContent] = [true, ""];
}

unlock.onsubmit = event => {
  event.preventDefault();
  showModel().then(
    () => question.focus(),
    error => { keyFault.textContent = error.status === 401 ? "That key was refused." : error.message; },
  );
};

function fill(table, rows) {
  table.replaceChildren();
  for (const [name, value] of rows) table.insertRow().append(element("th", name), element("td", value));
}

// Each sample of one metric: its labels, and its `value`.
function samples(text, name) {
  const unescape = label => label.replace(/\\(.)/g, (_, character) => character === "n" ? "\n" : character);
  return [...text.matchAll(new RegExp(`^${name}(?:\\{(.*)\\})? (\\S+)$`, "gm"))].map(([, labels = "", value]) => {
    const pairs = [...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map(([, name, label]) => [name, unescape(label)]);
    return {...Object.fromEntries(pairs), value: Number(value)};
  });
}

function showPlan(metrics) {
  const operations = new Map();
  for (const {operation, kernel, max_tokens} of samples(metrics, "octavo_kernel_info").sort((a, b) => a.max_tokens - b.max_tokens)) {
    operations.set(operation, [...operations.get(operation) ?? [], `${kernel}, up to ${whole(max_tokens)} tokens`]);
  }
  const rows = [...operations].sort().map(([operation, kernels]) => [operation, kernels.join("\n")]);
  fill(plan, rows.length ? rows : [["every layer", "the CPU"]]);
  const lost = samples(metrics, "octavo_kernel_fallback_info");
  fallbacks.textContent = lost.map(({kernel, reason}) => `${kernel} is off: ${reason}.`).join(" ");
}

// The last look at a server that was ready.
let before = null;

function showState(state) {
  [before, card, model.textContent, fallbacks.textContent] = [null, null, "", ""];
  fill(load, [["State", state]]);
  fill(plan, []);
}

async function watch() {
  const metrics = await (await fetch("metrics", {signal: AbortSignal.timeout(5000)})).text();
  // Each data-parallel rank has a sample of its own.
  const value = name => samples(metrics, name).reduce((sum, {value}) => sum + value, 0);
  const mean = name => value(name) / samples(metrics, name).length;
  if (!value("octavo_ready")) return showState("not ready");
  const now = {time: performance.now(), prompt: value("vllm:prompt_tokens_total"), output: value("vllm:generation_tokens_total")};
  // The server may have restarted between any two looks. A key that was refused is not tried again at each.
  if (unlock.hidden || !before) await showModel().catch(() => {});
  now.started = card?.created;
  if (before && (now.started !== before.started || now.prompt < before.prompt || now.output < before.output)) before = null;
  const rate = kind => before ? whole((now[kind] - before[kind]) / (now.time - before.time) * 1000) : "";
  fill(load, [
    ["Running", whole(value("vllm:num_requests_running"))],
    ["Waiting", whole(value("vllm:num_requests_waiting"))],
    ["Prompt tokens/s", rate("prompt")],
    ["Output tokens/s", rate("output")],
    ["KV cache in use", `${whole(100 * mean("vllm:kv_cache_usage_perc"))}%`],
  ]);
  if (!before) showPlan(metrics);
  before = now;
}

for (;;) {
  if (document.hidden) before = null;
  else await watch().catch(() => showState("not answering"));
  await new Promise(wake => setTimeout(wake, 1000));
}
