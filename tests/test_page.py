"""The page at `/`, in headless Chromium. It runs where `chromedriver` is on PATH (Debian's `chromium-driver`)."""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.request

import pytest
from conftest import HTTP, PATIENCE_S

pytestmark = pytest.mark.skipif(
    not shutil.which("chromedriver"),
    reason="install Chromium and chromedriver (Debian: apt-get install chromium chromium-driver)",
)

SUM = "Bo has 220 coins and gets 607 more. How many coins does Bo have?"
MARKUP = '<img src="x" onerror="document.title = 1"><b>&amp;</b>'
ENTER = "\ue007"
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
        spy = """const fields = arguments[0], fetch = window.fetch;
            window.sent = [];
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

    def enter(self, selector, text):
        self.call(f"{self.element(selector)}/value", {"text": text + ENTER})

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
            yield browser
            browser.call("", method="DELETE")
        finally:
            driver.terminate()


def test_a_chat_streams_with_its_reasoning_folded_and_is_kept_until_cleared(browser, serve, deepseek_mini):
    server = serve(deepseek_mini, "--served-model-name", MARKUP)
    browser.open(server, temperature=0)
    browser.ask(SUM)
    answer = browser.wait_for(".answer", "827")
    browser.wait_for("small", r"^\d+ tokens · [\d.]+ tokens/s · first after")
    browser.wait_for("details", "^Reasoning$")
    browser.click("summary")
    browser.wait_for("details", r"0\+7\+0=07")

    browser.ask("Repeat: rain")
    browser.click("#clear")
    browser.ask("Repeat: cloud")
    chats = [[message["content"].strip() for message in body["messages"]] for body in browser.run("return sent")]
    assert chats == [[SUM], [SUM, answer.strip(), "Repeat: rain"], ["Repeat: cloud"]]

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


def test_a_key_is_asked_for_and_a_refusal_is_shown(browser, launch, mixtral_mini):
    browser.open(launch(mixtral_mini, "--api-key", "secret"), temperature=0)
    browser.ask("Repeat: rain green")
    browser.wait_for("#chat .bad", "valid API key")
    browser.enter("#key", "secret")
    browser.wait_for("#model", "mixtral-mini")
    browser.ask("Repeat: rain green")
    browser.wait_for("article:last-child .answer", "rain green")
