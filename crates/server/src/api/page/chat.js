// The conversation: sending, the reply as it grows, and what happens to a message that gets none.

const [chat, ask, question, send, clear, reply] = byIds("chat ask question send clear reply");

// `failed` is the last turn's elements, if it got no answer.
let conversation = [], running = null, failed = [];

// The chat stays at its end, whatever grows, until the reader scrolls up.
let follows = true, lastTop = 0;
function follow() {
  if (!follows) return;
  chat.scrollTop = chat.scrollHeight;
  lastTop = chat.scrollTop;
}
chat.onscroll = () => {
  const below = chat.scrollHeight - chat.scrollTop - chat.clientHeight;
  follows = chat.scrollTop < lastTop ? below < 2 : follows || below < 40;
  lastTop = chat.scrollTop;
};
new ResizeObserver(follow).observe(chat);

function explain(error, text, earlier) {
  if (error.status === 401) return "This server needs a valid API key. Enter it below.";
  if (!/maximum context length/.test(error.message)) return error.message;
  const context = `the model's context${card ? ` of ${whole(card.max_model_len)} tokens` : ""}`;
  if (!earlier.length) return `This message does not fit in ${context}. Shorten it.`;
  const isMostOfIt = text.length > earlier.reduce((length, message) => length + message.content.length, 0);
  if (isMostOfIt) return `This message does not fit in what is left of ${context}. Shorten it, or clear the chat.`;
  return `The chat has outgrown ${context}. Clear the chat to go on.`;
}

// Streams the reply to `text` into `view`. Gives the answer, or nothing if the message has to be sent again.
async function answer(text, earlier, view, signal) {
  const [fold, reasoning, content, working, fault, figures] =
    ["details", ".reasoning", ".answer", ".working", ".bad", "small"].map(selector => view.querySelector(selector));
  const stream_options = {include_usage: true, continuous_usage_stats: true};
  const body = JSON.stringify({messages: [...earlier, {role: "user", content: text}], stream: true, stream_options});
  const sent = performance.now();
  let first, frame = null, thought = "", said = "", speed = [], ending = null;

  // Once a frame: a layout for each token would freeze the page on a fast server.
  function draw() {
    cancelAnimationFrame(frame);
    frame = null;
    fold.hidden = !thought.trim();
    sync(reasoning, [thought.trimStart()]);
    sync(content, markdown(said));
    const waited = Math.floor((performance.now() - sent) / 1000);
    working.hidden = ending !== null || Boolean(said.trim());
    working.textContent = fold.hidden ? `Waiting for the first token…${waited ? ` ${waited} s` : ""}` : "Reasoning…";
    figures.textContent = [...speed, ending].filter(Boolean).join(" · ");
    follow();
  }
  const clock = setInterval(draw, 1000);
  draw();
  try {
    for await (const {choices: [choice], usage} of events(await call("v1/chat/completions", {method: "POST", body, signal}))) {
      if (!choice) continue;
      thought += choice.delta.reasoning ?? "";
      said += choice.delta.content ?? "";
      if (choice.finish_reason === "length") {
        ending = usage.total_tokens >= card?.max_model_len ? "the context is full; clear the chat to go on" : "cut at the length limit";
      }
      const now = performance.now(), tokens = usage.completion_tokens;
      if (!tokens) continue;
      first ??= now;
      const rate = (tokens - 1) / (now - first) * 1000;
      speed = [`${whole(tokens)} tokens`, rate > 0 && rate < Infinity && `${rate.toFixed(1)} tokens/s`, `first after ${whole(first - sent)} ms`];
      frame ??= requestAnimationFrame(draw);
    }
    if (!said.trim()) fault.textContent = "The reply ended with no answer.";
  } catch (error) {
    if (signal.aborted) ending = "stopped";
    else fault.textContent = explain(error, text, earlier);
  }
  clearInterval(clock);
  ending ??= "";
  draw();
  // Some templates refuse a question that has no answer after it.
  return said.trim() && !fault.textContent ? said : null;
}

async function submit(text) {
  const earlier = conversation, bubble = element("p", text, "question"), view = reply.content.firstElementChild.cloneNode(true);
  // The same message again takes the failed one's place.
  if (failed[0]?.textContent === text) failed.forEach(it => it.remove());
  chat.querySelector(".retry")?.remove();
  chat.append(bubble, view);
  if (question.value.trim() === text) question.value = "";
  [running, failed, follows, send.textContent] = [new AbortController(), [], true, "Stop"];
  const said = await answer(text, earlier, view, running.signal);
  [running, send.textContent] = [null, "Send"];
  if (said) {
    earlier.push({role: "user", content: text}, {role: "assistant", content: said});
  } else if (view.isConnected) {
    failed = [bubble, view];
    view.append(Object.assign(element("button", "Retry", "retry"), {onclick: () => submit(text)}));
    question.value ||= text;
    follows = true;
    follow();
  }
  (unlock.hidden ? question : key).focus();
}

ask.onsubmit = event => {
  event.preventDefault();
  if (running) running.abort();
  else if (question.value.trim()) submit(question.value.trim());
};
// Send turns into Stop, and back, between the two halves of a double click.
send.onclick = event => {
  if (event.detail > 1) event.preventDefault();
};
question.onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ask.requestSubmit();
};
clear.onclick = () => {
  running?.abort();
  [conversation, failed] = [[], []];
  chat.replaceChildren();
  question.focus();
};

