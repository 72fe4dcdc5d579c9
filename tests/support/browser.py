"""Drives the chat page in headless Chromium."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHAT = "**/v1/chat/completions"
PATIENCE_MS = 60_000  # only a failing test waits this long


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "The chat page's tests need Chromium on PATH. On Debian: apt install chromium"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


class ChatPage:
    """A tab that notes each request, and all that the page should never do."""

    def __init__(self, page, origin):
        self.page, self.origin = page, origin
        self.urls, self.requests, self.faults = [], [], []
        self.box = page.get_by_role("textbox", name="Message")
        self.problem = page.locator("#problem")
        self.turns = page.locator(".turn")
        self.answer = page.locator(".turn > .reply > .answer").last
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", self._note_request)
        page.on("pageerror", self.faults.append)
        page.on("console", self._note_message)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def set(self, **settings):
        self.button("Settings").click()
        for name, value in settings.items():
            self.page.get_by_label(name.replace("_", " ")).fill(str(value))
        self.button("Done").click()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text="Hello"):
        """Send a message, and wait for the end of its reply."""
        earlier = self.turns.count()
        self.send(text)
        expect(self.turns.nth(earlier)).to_have_attribute("aria-busy", "false")

    def script(self, *replies):
        """Answer the next requests with these lists of events, in the server's place."""
        bodies = iter("".join(f"data: {json.dumps(e)}\n\n" for e in events) for events in replies)
        self.page.route(CHAT, lambda route: route.fulfill(body=next(bodies)), times=len(replies))

    def texts(self, selector):
        return self.answer.locator(selector).all_text_contents()

    def _note_request(self, request):
        self.urls.append(request.url)
        if not request.url.startswith(f"{self.origin}/"):
            self.faults.append(f"A request left for {request.url}")
        if request.method == "POST":
            self.requests.append(request.post_data_json)

    def _note_message(self, message):
        # Breaches of the Content-Security-Policy show here. So do refusals, which tests ask for.
        if message.type == "error" and "/v1/" not in message.location["url"]:
            self.faults.append(message.text)


def event(*tokens, **delta):
    """A streamed chunk. Each token is its text and its source."""
    listed = [{"text": text, "source": source} for text, source in tokens]
    return {"choices": [{"delta": delta, "tokens": listed}]}


def ending(tokens_per_second=1000.0):
    stats = {"tokens_per_second": tokens_per_second, "acceptance_length": 2.5}
    return {"choices": [{"delta": {}, "finish_reason": "stop", "stats": stats}]}


def reply(text, **stats):
    return [event((text, "target"), content=text), event(("", "target")), ending(**stats)]
