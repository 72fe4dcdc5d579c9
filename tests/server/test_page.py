"""The chat page, in Chromium, on a real server. Some tests script the model's side."""

import random
import re
import threading
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from paceline import SamplingParams
from support.browser import CHAT, ChatPage, chromium, ending, event, reply
from support.engines import load
from support.servers import serving, wait_until

KEY = "open-sesame"
NUMBER = re.compile(r"^\d+\.\d$")

MARKDOWN = """\
# Title
Some **bold _and_ more**, ~~gone~~, `a*b*c`, snake_case_name, 2*x**2*y**3 and \\*stars\\*.

3. three
   - inner
   - ```
     nested
     ```

4. four

> quoted
> > twice

---
| Left | Right |
|:--|--:|
| a \\| b | *1* |

```python
def f():

    return "**x**"
```
[docs](https://example.com/a_(b)) or https://example.com/bare.
"""

HOSTILE = """\
<img src="/static/img" onerror="document.title='run'"><script>document.title='run'</script>
[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/health) [e](//x.test)
![pixel](https://example.com/pixel.png) [f](https://example.com/"onclick="alert(1))

```"><b>
</code></pre><b>code</b>
```
"""

# Shows each text whole, and again a few characters at a time.
RENDER = """async (texts) => {
    const { MarkdownView } = await import("/static/markdown.js");
    const { Sourced } = await import("/static/sourced.js");
    return texts.map(([text, stride]) => {
        const marks = text.split("").map((_, index) => "ttddddlllg"[index % 10]).join("");
        const source = new Sourced(text, marks);
        return [text.length, stride].map((step) => {
            const element = document.createElement("div");
            const view = new MarkdownView(element);
            for (let end = 0; end < text.length; ) view.show(source.slice(0, (end += step)));
            return element.innerHTML;
        });
    });
}"""


@pytest.fixture(scope="module")
def llm(tiny_target):
    """A model that drafts for itself, and so guesses well."""
    return load(tiny_target, tiny_target, {"num_speculative_tokens": 3}, max_model_len=512)


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def opened(browser, url, **options):
    with browser.new_context(reduced_motion="reduce", **options) as context:
        chat = ChatPage(context.new_page(), url)
        chat.page.goto(url)
        yield chat
        assert not chat.faults


@pytest.fixture
def chat(browser, server):
    with opened(browser, server.url) as chat:
        yield chat


@pytest.fixture
def stall(llm, monkeypatch):
    """Until this event is set, no reply gets past its 12th token."""
    released, step = threading.Event(), llm.engine.step

    def stalling_step():
        if released.is_set() or all(s.generated < 12 for s in llm.engine.scheduler.running):
            return step()
        time.sleep(0.01)
        return []

    monkeypatch.setattr(llm.engine, "step", stalling_step)
    yield released
    released.set()


def test_a_conversation_follows_the_settings_and_carries_its_turns(chat, llm):
    chat.set(System_prompt="Be brief.", Temperature=0, Max_tokens=21)
    chat.page.reload()
    chat.box.fill("One")
    chat.box.press("Shift+Enter")
    chat.box.press("Enter")
    expect(chat.turns.locator(".note")).to_have_text("The reply reached the token limit.")

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One\n"}]
    [expected] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=21))
    counts = [str(expected.stats.accepted), "", "", str(21 - expected.stats.accepted)]
    assert chat.page.locator(".legend b").all_text_contents() == counts
    assert chat.texts(".draft")
    expect(chat.page.locator(".acceptance")).to_have_text(f"{expected.stats.acceptance_length:.1f}")

    chat.ask("Two")
    messages += [
        {"role": "assistant", "content": expected.text},
        {"role": "user", "content": "Two"},
    ]
    assert chat.requests[-1]["messages"] == messages

    chat.button("New chat").click()
    chat.ask("Three")
    assert [m["content"] for m in chat.requests[-1]["messages"]] == ["Be brief.", "Three"]
    assert chat.turns.count() == 1


def test_figures_are_live_and_stopping_keeps_the_text_and_frees_the_engine(chat, llm, stall):
    chat.set(Temperature=0, Max_tokens=24)
    chat.send("Hello")
    expect(chat.page.locator(".legend b").first).to_have_text("9")
    expect(chat.page.locator(".acceptance")).to_have_text("4.0")
    expect(chat.page.locator(".speed")).to_have_text(NUMBER)
    text = chat.answer.text_content()

    chat.button("Stop").click()
    expect(chat.turns.locator(".note")).to_have_text("Stopped.")
    expect(chat.button("Send")).to_be_focused()
    assert chat.answer.text_content() == text != ""
    wait_until(lambda: not llm.engine.scheduler.running)

    stall.set()
    chat.button("Try again").click()
    expect(chat.turns.locator(".note")).to_have_text("The reply reached the token limit.")
    assert chat.requests[1]["messages"] == chat.requests[0]["messages"]


def test_a_new_chat_ends_a_running_reply_and_a_running_replay(chat, stall):
    chat.set(Temperature=0, Max_tokens=24)
    chat.send("Hello")
    expect(chat.answer).not_to_be_empty()
    chat.button("New chat").click()
    expect(chat.button("Send")).to_be_visible()

    chat.script(reply("Scripted"))
    chat.ask("Hello")
    chat.button("Replay side by side").click()
    expect(chat.button("Replay side by side")).to_be_disabled()
    chat.page.keyboard.press("Escape")
    expect(chat.page.locator(".replay")).to_have_count(0)
    chat.button("Replay side by side").click()
    chat.button("New chat").click()
    expect(chat.button("Send")).to_be_visible()
    assert chat.turns.count() == 0
    expect(chat.problem).to_be_empty()


def test_the_replay_is_two_more_runs_of_one_sampled_request(chat):
    chat.page.add_init_script("Math.random = () => 0.25")
    chat.page.reload()
    chat.set(Temperature=1, Max_tokens=30)
    chat.ask()
    chat.set(Temperature=0.5)
    chat.button("Replay side by side").click()
    expect(chat.page.locator(".verdict")).to_contain_text("The two texts are identical.")

    first, drafted, plain = chat.requests
    assert first["seed"] == 2**29
    assert drafted == first
    assert plain == first | {"speculate": False}
    lanes = chat.page.locator(".lane .answer")
    assert lanes.all_text_contents() == [chat.answer.text_content()] * 2
    assert lanes.first.locator(".draft").count() > 0
    assert lanes.last.locator(".draft").count() == 0


def test_the_replay_plays_in_time_and_owns_up_to_a_loss_and_a_difference(chat):
    chat.page.emulate_media(reduced_motion="no-preference")
    chat.script(
        reply("One"), reply("One", tokens_per_second=0.001), reply("Two", tokens_per_second=100)
    )
    chat.ask()
    chat.button("Replay side by side").click()
    times = chat.page.locator(".lane .time")
    expect(times).to_have_text([re.compile(r"^\d+\.\d s$"), "100.0 tokens/s · 0.01 s"])
    chat.button("Skip to the end").click()
    expect(chat.page.locator(".verdict")).to_have_text(
        re.compile(r"^0\.00. the speed with the draft\. The two texts differ\.$")
    )


def test_markdown_becomes_elements_and_code_can_be_copied(chat):
    chat.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    chat.script(reply(MARKDOWN))
    chat.ask()
    expected = {
        "h3": ["Title"],
        "h3 + p": ["Some bold and more, gone, a*b*c, snake_case_name, 2*x**2*y**3 and *stars*."],
        "strong": ["bold and more"],
        "em": ["and", "1"],
        "del": ["gone"],
        "p code": ["a*b*c"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul p, ol ul pre": ["inner", "nested\n"],
        "blockquote blockquote": ["twice"],
        "hr": [""],
        "td": ["a | b", "1"],
        ".right": ["Right", "1"],
        "a[href='https://example.com/a_(b)']": ["docs"],
        "a[href='https://example.com/bare']": ["https://example.com/bare"],
    }
    assert {selector: chat.texts(selector) for selector in expected} == expected

    code = 'def f():\n\n    return "**x**"'
    for name, text in [("Copy the code", code), ("Copy", MARKDOWN)]:
        chat.button(name).click()
        wait_until(lambda text=text: chat.page.evaluate("navigator.clipboard.readText()") == text)


def test_markdown_is_the_same_streamed_as_whole_and_loses_no_word(chat):
    pieces = [*"\n\n\n\n  *_`|>-[]", "**", "~~", "\n```\n", "# ", "- ", "1. ", "\n|-|\n", "\n|Q|"]
    pieces += ["Q", "Q", "Q", "Q ", "---", "\r\n", "](http://a.test)"]
    rng = random.Random(0)
    texts = [(MARKDOWN, 1), (HOSTILE, 1)]
    texts += [("".join(rng.choices(pieces, k=40)), rng.randint(1, 4)) for _ in range(150)]
    stuck = ["> ", "- ", "*Q ", "[", "[Q](", "`Q``", "http://(", "**Q *", "|", " "]
    texts += [(piece * (4000 // len(piece)) + "Q", 3000) for piece in stuck]
    for (text, _), (whole, streamed) in zip(texts, chat.page.evaluate(RENDER, texts), strict=True):
        assert streamed == whole, text
        assert re.sub(r"<[^>]*>", "", whole).count("Q") == text.count("Q"), text


def test_no_text_becomes_markup_or_loads_anything(chat):
    chat.script([event(reasoning=HOSTILE), *reply(HOSTILE)])
    chat.ask(HOSTILE)
    chat.page.get_by_text("Reasoning").click()
    expect(chat.page.locator(".reasoning")).to_contain_text("<script>")
    assert chat.page.locator(".question").text_content() == HOSTILE
    assert HOSTILE.splitlines()[0] in chat.answer.text_content()
    assert chat.turns.locator("img, script, .prose b, [onclick], [onerror]").count() == 0
    links = chat.answer.locator("a").evaluate_all("all => all.map(a => [a.text, a.href, a.rel])")
    assert links == [
        ["Image: pixel", "https://example.com/pixel.png", "noreferrer"],
        ["f", "https://example.com/%22onclick=%22alert(1)", "noreferrer"],
    ]


def test_marks_follow_their_tokens_through_reasoning_and_markdown(chat):
    chat.script(
        [
            event(("<think>", "target"), ("t", "draft"), reasoning="t"),
            event(("</think>", "lookup"), ("A **", "target"), ("bold", "draft"), content="A **bo"),
            event(("** 🚲", "lookup"), ("}", "grammar"), ("", "target"), content="ld** 🚲}"),
            ending(tokens_per_second=12.34),
        ]
    )
    chat.ask()
    sources = ["draft", "lookup", "grammar"]
    assert [chat.texts(f".{source}") for source in sources] == [["bold"], [" 🚲"], ["}"]]
    legend = chat.page.locator(".legend li")
    expect(legend).to_have_text(["draft 2", "lookup 2", "grammar 1", "model 3"])
    expect(chat.page.locator(".speed")).to_have_text("12.3")
    expect(chat.page.get_by_role("status")).to_have_text("A bold 🚲}")

    thought = chat.page.locator(".reasoning .draft")
    expect(thought).to_be_hidden()
    chat.page.get_by_text("Reasoning").press("Enter")
    expect(thought).to_have_text("t")

    lines = "all => all.map(span => getComputedStyle(span).borderBottomStyle)"
    assert chat.answer.locator("span").evaluate_all(lines) == ["solid", "dotted", "double"]
    chat.button("Settings").click()
    chat.page.get_by_label("Mark who guessed").uncheck()
    assert chat.answer.locator("span").evaluate_all(lines) == ["none"] * 3


def test_a_message_that_gets_no_reply_comes_back_with_the_reason(chat):
    chat.send("long " * 200)
    expect(chat.problem).to_contain_text("too long for the model")
    expect(chat.box).to_have_value("long " * 200)

    failures = {
        "busy": lambda route: route.fulfill(status=429, json={"error": {"message": "Full."}}),
        "could not answer": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
        "cannot be reached": lambda route: route.abort(),
    }
    for words, failure in failures.items():
        chat.page.route(CHAT, failure, times=1)
        chat.send(words)
        expect(chat.problem).to_contain_text(words)
        expect(chat.box).to_have_value(words)

    chat.page.route(CHAT, lambda route: None, times=1)  # never answered
    chat.send("First")
    chat.box.fill("Second")
    chat.button("Stop").click()
    expect(chat.box).to_have_value("First\n\nSecond")
    assert chat.turns.count() == 0
    chat.page.reload()
    expect(chat.box).to_have_value("First\n\nSecond")


def test_a_reply_that_breaks_off_keeps_its_text(chat):
    half = event(("Half", "target"), content="Half")
    chat.script([half], [half, {"error": {"message": "<b>Shutting down.</b>"}}])
    for words in ["connection to the server was lost", "<b>Shutting down.</b>"]:
        chat.ask()
        expect(chat.problem).to_contain_text(words)
        expect(chat.answer).to_have_text("Half")
        expect(chat.button("Try again")).to_be_visible()


def test_the_key_is_asked_for_and_stays_out_of_urls(browser, tiny_target):
    llm = load(tiny_target, max_model_len=64)
    with serving(llm, api_key=KEY) as server, opened(browser, server.url) as chat:
        chat.button("Cancel").click()
        expect(chat.problem).to_contain_text("needs an API key")
        chat.send("Hello")
        field = chat.page.get_by_label("API key", exact=True)
        field.fill("wrong")
        field.press("Enter")
        expect(chat.page.get_by_text("The server refused that key.")).to_be_visible()
        field.fill(KEY)
        field.press("Enter")
        expect(chat.button("Copy")).to_be_visible()
        expect(chat.button("Replay side by side")).to_be_hidden()  # there is no draft

        chat.page.reload()
        expect(chat.page.locator("#model")).to_contain_text("cpu")
        assert not [url for url in chat.urls if KEY in url or "?" in url]
        assert KEY not in chat.page.evaluate("JSON.stringify(localStorage) + document.cookie")


def test_nothing_overflows_a_phone(browser, server):
    phone = {"viewport": {"width": 320, "height": 640}, "color_scheme": "dark"}
    with opened(browser, server.url, **phone) as chat:
        wide = "x" * 200
        chat.script(*[reply(f"{wide}\n\n```\n{wide}\n```\n|{wide}|\n|-|\n")] * 3)
        chat.ask(wide)
        chat.button("Replay side by side").click()
        expect(chat.button("Play again")).to_be_visible()
        overflow = "all => all.map(part => part.scrollWidth - part.clientWidth)"
        assert chat.page.locator("html, main").evaluate_all(overflow) == [0, 0]
        expect(chat.button("Send")).to_be_in_viewport(ratio=1)
