// Calls to the server. Paths are relative, for proxies. An error's message is fit to show.

const NOT_ANSWERING = "The server is not answering.";
const refusal = (status, message) => Object.assign(new Error(message), {status});
const lost = () => { throw new Error(NOT_ANSWERING); };

async function call(path, options = {}) {
  const secret = key.value.trim();
  // `fetch` would fail on it as if the server were down.
  if (/[^ -\xff]/.test(secret)) throw refusal(401, "That key has a character that a header cannot hold.");
  const headers = {"Content-Type": "application/json", ...(secret && {Authorization: `Bearer ${secret}`})};
  const response = await fetch(path, {headers, ...options}).catch(lost);
  if (response.status === 401) unlock.hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const fromProxy = response.status >= 502 ? NOT_ANSWERING : `The server answered ${response.status}.`;
  throw refusal(response.status, body?.error?.message ?? fromProxy);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read().catch(lost)).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  lost();
}

