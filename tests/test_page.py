"""The page at `/` and the benchmark report, in headless Chromium. They need `chromedriver` on PATH."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from conftest import HTTP, PATIENCE_S

pytestmark = pytest.mark.skipif(
    not shutil.which("chromedriver"),
    reason="install Chromium and chromedriver (Debian: apt-get install chromium chromium-driver)",
)

SUM = "Bo has 220 coins and gets 607 more. How many coins does Bo have?"
MARKUP = '<img src="x" onerror="document.title = 1"><b>&amp;</b>'
ENTER = "\ue007"
NEW_LINE = "\ue008\ue007\ue000"  # Shift and Enter.
NOT_ANSWERING = "^The server is not answering"
STORED_RESULTS = Path(__file__).parent / "stored/bench-v1.json"
FLAGS = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-proxy-server"]
if os.geteuid() == 0:
    FLAGS.append("--no-sandbox")  # Chromium's sandbox does not start as root.


class Browser:
    """As much of WebDriver as these tests need."""

    def __init__(self, driver_url):
        self.url = f"{driver_url}/session"
        options = {"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "ALL"}}
        self.url += "/" + self.call("", {"capabilities": {"alwaysMatch": options}})["sessionId"]

    def call(self, path, body=None, method=None):
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode())
        request.method = method or request.get_method()
        with HTTP.open(request, timeout=PATIENCE_S) as reply:
            return json.load(reply)["value"]

    def open(self, server, **fields):
        """`fields` are added to each chat that the page sends, and the chats are kept in `window.sent`."""
        self.call("/url", {"url": server.url})
        spy = """const fetch = window.fetch;
            [window.fields, window.sent] = [arguments[0], []];
            window.fetch = (path, options) => {
                if (!options.body) return fetch(path, options);
                sent.push(JSON.parse(options.body));
                return fetch(path, {...options, body: JSON.stringify({...sent.at(-1), ...fields})});
            };"""
        self.run(spy, fields)

    def run(self, script, *arguments):
        return self.call("/execute/sync", {"script": script, "args": arguments})

    def element(self, selector):
        (name,) = self.call("/element", {"using": "css selector", "value": selector}).values()
        return f"/element/{name}"

    def type(self, selector, text):
        self.call(f"{self.element(selector)}/value", {"text": text})

    def enter(self, selector, text):
        self.call(f"{self.element(selector)}/clear", {})
        self.type(selector, text + ENTER)

    def paste(self, text):
        self.run("question.value = arguments[0]", text)

    def draft(self):
        return self.run("return question.value")

    def chats(self):
        return [[message["content"].strip() for message in body["messages"]] for body in self.run("return sent")]

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(it => it.textContent)", selector)

    def shows(self, selector):
        """Whether its middle is on the screen, with nothing over it."""
        look = """const it = document.querySelector(arguments[0]), {x, y, width, height} = it.getBoundingClientRect();
            return it.contains(document.elementFromPoint(x + width / 2, y + height / 2))"""
        return self.run(look, selector)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": size})

    def scrolls_sideways(self):
        return self.run(
            "return [...document.querySelectorAll('html, #chat')].some(it => it.scrollWidth > it.clientWidth)"
        )

    def double_click(self, selector):
        target = {"element-6066-11e4-a52e-4f735466cecf": self.element(selector).removeprefix("/element/")}
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        actions = [{"type": "pointerMove", "origin": target, "x": 0, "y": 0}, *click, *click]
        self.call("/actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]})

    def click(self, selector):
        self.call(f"{self.element(selector)}/click", {})

    def wait_for(self, selector, pattern):
        """The text that a person sees there, once it matches."""
        deadline = time.monotonic() + PATIENCE_S
        look = "const it = document.querySelector(arguments[0]); return it?.checkVisibility() ? it.innerText : ''"
        while not re.search(pattern, text := self.run(look, selector)):
            assert time.monotonic() < deadline, f"{selector} shows {text!r}"
            time.sleep(0.02)
        return text

    def ask(self, question):
        self.enter("#question", question)
        self.wait_for("#send", "Send")


@pytest.fixture(scope="module")
def browser():
    with subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            browser = Browser(f"http://127.0.0.1:{port}")
            browser.resize(390, 700)  # A phone, where most is out of view.
            yield browser
            browser.call("", method="DELETE")
        finally:
            driver.terminate()


def test_a_chat_streams_with_its_reasoning_folded_and_is_kept_until_cleared(browser, serve, deepseek_mini):
    server = serve(deepseek_mini, "--served-model-name", MARKUP)
    browser.open(server, temperature=0)
    browser.ask(SUM)
    browser.wait_for(".answer", "827")
    browser.wait_for("small", r"^\d+ tokens · [\d.]+ tokens/s · first after")
    browser.wait_for("details", "^Reasoning$")
    browser.click("summary")
    browser.wait_for("details", r"0\+7\+0=07")

    browser.ask("Repeat: rain")
    browser.click("#clear")
    browser.ask("Repeat: cloud")
    assert browser.chats() == [[SUM], [SUM, "Bo has 827 coins.\n#### 827", "Repeat: rain"], ["Repeat: cloud"]]

    browser.wait_for("#plan", "CPU")
    fetched = browser.run("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert fetched and all(url.startswith(server.url) for url in fetched)
    assert browser.call("/se/log", {"type": "browser"}) == []


def test_markup_stays_text(browser, serve, deepseek_mini):
    browser.open(serve(deepseek_mini, "--served-model-name", MARKUP), temperature=0, guided_choice=[MARKUP])
    browser.wait_for("#model", re.escape(MARKUP))
    browser.ask(SUM)
    assert browser.wait_for(".answer", ".") == MARKUP
    browser.enter("#question", MARKUP)
    browser.wait_for("#chat > :nth-child(3)", re.escape(MARKUP))
    assert browser.run("return [document.title, document.querySelectorAll('img, b').length]") == ["octavo", 0]


def test_the_load_is_live_and_stop_cancels_the_request(browser, serve, deepseek_mini):
    browser.open(serve(deepseek_mini, "--served-model-name", MARKUP), ignore_eos=True)
    browser.enter("#question", SUM)
    browser.wait_for("#load", r"(?s)Running\s+1.*Output tokens/s\s+[1-9]")
    browser.click("#send")
    browser.wait_for("#load", r"Running\s+0")
    browser.wait_for("#send", "Send")
    browser.wait_for("small", "· stopped$")


def test_the_load_counts_every_data_parallel_rank(browser, launch, mixtral_mini):
    server = launch(mixtral_mini, "-dp", 2)
    # Requests take the ranks in turn, so the page's goes to the second.
    server.post("/v1/completions", {"prompt": [5], "max_tokens": 1})
    browser.open(server, ignore_eos=True)
    browser.enter("#question", SUM)
    browser.wait_for("#load", r"Running\s+1")
    assert re.search(r'num_requests_running{.*engine="1"} 1', server.request("/metrics")[1])


def test_a_key_is_asked_for_and_a_refusal_is_shown(browser, launch, mixtral_mini):
    browser.open(launch(mixtral_mini, "--api-key", "secret"), temperature=0)
    browser.ask("Repeat: rain green")
    browser.wait_for("#chat .bad", "valid API key")
    assert browser.shows("#key")
    for wrong in ["wrong", "钥匙"]:
        browser.run("document.getElementById('key-fault').textContent = ''")
        browser.enter("#key", wrong)
        browser.wait_for("#key-fault", "refused")
    browser.enter("#key", "secret")
    browser.wait_for("#model", "mixtral-mini")
    browser.ask("Repeat: rain green")
    browser.wait_for("article:last-child .answer", "rain green")


def port_of(server):
    return server.url.rsplit(":", 1)[1]


def kill(server):
    server.process.kill()
    server.process.wait()


def test_a_message_or_a_chat_that_is_too_long_gets_the_right_advice_in_view(browser, launch, mixtral_mini):
    server = launch(mixtral_mini, "--max-model-len", 64)
    word = server.post("/tokenize", {"prompt": "Repeat: rain"})["tokens"][-1]
    browser.open(server, temperature=0, logit_bias={word: 100})
    browser.wait_for("#model", "64 tokens")
    browser.paste(long := "rain\n" * 200 + "green")
    browser.click("#send")
    browser.wait_for("#chat .bad", "^This message does not fit in the model's context of 64 tokens. Shorten it.$")
    assert browser.shows("#chat .bad") and browser.shows(".retry") and browser.draft() == long

    browser.ask("Repeat: rain green")
    browser.wait_for("article:last-child small", "the context is full; clear the chat")
    browser.ask("Hi")
    browser.wait_for("article:last-child .bad", "Clear the chat to go on.$")
    assert browser.shows("article:last-child .bad")
    browser.click("#clear")
    browser.click("#send")
    assert browser.chats()[-1] == ["Hi"]


def test_a_server_that_dies_is_named_and_the_message_is_kept_for_a_retry(browser, launch, mixtral_mini):
    server = launch(mixtral_mini, "--api-key", "secret")
    browser.open(server, temperature=0, ignore_eos=True)
    browser.wait_for("#unlock", "Use key")
    browser.enter("#key", "secret")
    browser.wait_for("#model", "mixtral-mini")
    browser.enter("#question", "Repeat: rain green")
    browser.wait_for(".answer", "rain green")
    kill(server)
    browser.wait_for("#chat .bad", NOT_ANSWERING)
    browser.wait_for("#load", "not answering")
    assert browser.draft() == "Repeat: rain green"
    browser.click(".retry")
    browser.wait_for(".retry", "Retry")
    assert re.match(NOT_ANSWERING, *filter(None, browser.texts("#chat .bad")))

    launch(mixtral_mini, "--port", port_of(server))
    browser.run("fields.ignore_eos = false")
    browser.click(".retry")
    browser.wait_for(".answer", "rain green")
    browser.wait_for("#send", "Send")
    assert browser.chats() == [["Repeat: rain green"]] * 3
    assert (browser.draft(), browser.texts(".question, .retry")) == ("", ["Repeat: rain green"])


def test_a_key_entered_while_the_server_is_down_is_not_blamed(browser, launch, mixtral_mini):
    browser.open(server := launch(mixtral_mini, "--api-key", "secret"))
    browser.wait_for("#unlock", "Use key")
    kill(server)
    browser.enter("#key", "secret")
    browser.wait_for("#key-fault", NOT_ANSWERING)
    browser.wait_for("#load", "not answering")
    launch(mixtral_mini, "--api-key", "secret", "--port", port_of(server))
    browser.wait_for("#model", "mixtral-mini")
    browser.wait_for("#unlock", "^$")


def test_a_restart_behind_a_hidden_tab_shows_the_new_model_and_no_negative_rate(browser, launch, mixtral_mini):
    browser.open(server := launch(mixtral_mini, "--served-model-name", "old"), temperature=0)
    browser.ask("Repeat: rain green")
    browser.wait_for("#load", r"Output tokens/s\s+\d")
    browser.run("""window.seen = [];
        new MutationObserver(() => seen.push(load.textContent)).observe(load, {childList: true});
        document.onvisibilitychange = () => seen.push(document.visibilityState);""")
    page = browser.call("/window")
    browser.call("/window", {"handle": browser.call("/window/new", {"type": "tab"})["handle"]})
    kill(server)
    launch(mixtral_mini, "--served-model-name", "new", "--port", port_of(server))
    browser.call("/window", method="DELETE")
    browser.call("/window", {"handle": page})
    browser.wait_for("#model", "^new ")
    browser.wait_for("#load", r"Output tokens/s\s+\d")
    seen = browser.run("return seen")
    assert "hidden" in seen and not any("-" in text for text in seen), seen


def test_a_wait_shows_and_neither_a_double_click_nor_stop_loses_the_message(browser, launch, mixtral_mini):
    browser.open(server := launch(mixtral_mini), temperature=0)
    server.process.send_signal(signal.SIGSTOP)
    browser.type("#question", "Repeat: rain green")
    browser.double_click("#send")
    browser.wait_for(".working", r"^Waiting for the first token… \d+ s$")
    assert browser.shows(".working") and browser.texts("#send") == ["Stop"]
    browser.click("#send")
    browser.wait_for("small", "^stopped$")
    assert browser.draft() == "Repeat: rain green"

    server.process.send_signal(signal.SIGCONT)
    browser.click(".retry")
    browser.wait_for(".answer", "rain green")
    browser.wait_for(".working", "^$")


MARKDOWN = f"""## Steps
Run **`ls` first**, as 2**3 and 2*3*4 are sums:

3. One
   - inner {MARKUP}

   ```sh
   if true; then
     echo '{MARKUP}' {"rain " * 9}.
   fi
   ```
7. Two

| a | b |
|---|---|
| `x` | y \\| z |

````
```
- never closed"""


def test_markdown_is_drawn_as_it_streams_and_only_with_text_nodes(browser, serve, mixtral_mini):
    browser.open(serve(mixtral_mini), temperature=0, guided_choice=[MARKDOWN])
    browser.ask("Repeat: rain")
    assert browser.texts(".answer > h3, .answer > p") == ["Steps", "Run ls first, as 2**3 and 2*3*4 are sums:"]
    assert browser.texts(".answer strong > code, .answer ol ul > li") == ["ls", f"inner {MARKUP}"]
    code = f"if true; then\n  echo '{MARKUP}' {'rain ' * 9}.\nfi"
    assert browser.texts(".answer li > pre, .answer > pre") == [code, "```\n- never closed"]
    assert browser.run("return [...document.querySelectorAll('ol > li')].map(it => it.value)") == [3, 7]
    assert browser.texts(".answer :is(th, td)") == ["a", "b", "x", "y | z"]
    assert browser.texts("img, b") == [] and not browser.scrolls_sideways()


def test_the_chat_follows_a_reply_while_a_draft_grows_but_not_once_scrolled_up(browser, serve, mixtral_mini):
    def after_more_lines():
        """How far the chat is from its top, and from its end."""
        lines = browser.wait_for(".answer", "").count("\n")
        browser.wait_for(".answer", rf"(.*\n){{{lines + 5}}}")
        return browser.run("return [chat.scrollTop, chat.scrollHeight - chat.scrollTop - chat.clientHeight]")

    browser.open(serve(mixtral_mini), guided_regex=r"(a\n){999}")
    browser.paste("rain\n" * 40)
    browser.click("#send")
    browser.type("#question", NEW_LINE.join(["one", "two", "three", "four"]))
    assert browser.draft() == "one\ntwo\nthree\nfour" and after_more_lines()[1] < 2
    browser.run("chat.scrollTop = 100")
    assert after_more_lines()[0] == 100
    browser.click("#send")


def test_a_report_marks_failures_names_its_runs_and_joins_loads_in_order(browser, octavo, tmp_path):
    run = json.loads(STORED_RESULTS.read_text())
    loads = [(8, 0), (1, 0), (64, 60), (2, 0), (128, 64)]
    run["points"] = [
        run["points"][0]
        | {"max_concurrency": clients, "request_rate": None, "output_throughput": 100.0 * clients}
        | {"failed": failed, "completed": 64 - failed}
        | ({"ttft_ms": None, "tpot_ms": None, "itl_ms": None} if failed == 64 else {})
        for clients, failed in loads
    ]
    files = [tmp_path / "a.json", tmp_path / "b.json", tmp_path / "b.json"]
    for file in files:
        file.write_text(json.dumps(run | {"label": MARKUP}))
    assert octavo("bench", "report", *files, "-o", tmp_path / "report.html").returncode == 0
    browser.call("/url", {"url": (tmp_path / "report.html").as_uri()})

    assert browser.texts("nav span") == [f"{MARKUP} (a.json)", f"{MARKUP} (b.json)", f"{MARKUP} (b.json) 2"]
    assert browser.shows("aside li") and browser.texts("aside li")[:2] == [
        f"{MARKUP} (a.json), 64 at once: 60 of 64 failed",
        f"{MARKUP} (a.json), 128 at once: 64 of 64 failed",
    ]
    first = "figure:first-child g:first-of-type"
    assert browser.texts(f"{first} text") == ["c8", "c1", "c64: 60 of 64 failed", "c2"]
    assert [len(browser.texts(f"{first} {mark}")) for mark in ("circle", ".failed")] == [3, 1]
    line = browser.run("return [...document.querySelector('polyline').points].map(it => it.x)")
    assert len(line) == 3 and line == sorted(set(line))
    assert browser.texts("img, b") == [] and not browser.scrolls_sideways()
