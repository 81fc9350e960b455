"""The chat page, in headless Chromium."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.servers import threaded_server, wait_until

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    for flag in ("headless", "no-first-run", *(f"disable-{name}" for name in quiet)):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def find(browser, thinker):
    browser.get("about:blank")
    browser.execute_cdp_cmd(
        "Storage.clearDataForOrigin", {"origin": str(thinker.base_url), "storageTypes": "all"}
    )
    browser.get(str(thinker.base_url))
    return lambda selector: browser.find_elements("css selector", selector)[-1]


def say(find, text):
    find("#text").send_keys(text, Keys.ENTER)
    wait_until(lambda: find("#send").is_displayed())


def test_text_stays_text_and_reasoning_is_folded(browser, find, think):
    think(f"<think>{MARKUP}</think>{MARKUP}")
    say(find, MARKUP)
    assert find(".user .content").text == find(".assistant .content").text == MARKUP
    assert "tokens/s" in find(".assistant .note").text
    assert not find(".assistant .reasoning").is_displayed()
    find(".assistant summary").click()
    assert find(".assistant .reasoning").text == MARKUP
    assert browser.title == "corelm" and not browser.find_elements("css selector", "img, b")


def test_settings_history_and_errors(find, think, requests, thinker):
    think("Many words")
    find("#settings summary").click()
    find("#max_tokens").send_keys("4")
    say(find, "a")
    say(find, "b")
    assert "cut off" in find(".assistant .note").text
    prompt = thinker.prompt_text(requests[1])
    assert prompt == "[user]a[assistant]Many[user]b[assistant]"
    find("#temperature").send_keys("9")
    say(find, "c")
    assert "temperature must be" in find(".error").text


def test_stop(find, think, thinker, slow_steps):
    think("a" * 900)
    find("#text").send_keys("Hi", Keys.ENTER)
    wait_until(lambda: find(".assistant .content").text)
    find("#stop").click()
    wait_until(lambda: thinker.worker.engine.is_idle and "stopped" in find(".note").text, 5)


def texts(browser, selector):
    return [node.text for node in browser.find_elements("css selector", selector)]


def test_markdown_is_rendered_and_code_can_be_copied(browser, find, think):
    think(f"## Plan\n1. **one**\n   - `two`\n2. [x](javascript:alert)\n\n```html\n{MARKUP}\n```")
    say(find, "a")
    assert texts(browser, ".content h3, ol > li > strong, li li code, pre") == [
        "Plan",
        "one",
        "two",
        MARKUP,
    ]
    assert not texts(browser, "a, img")
    find("figure button").click()
    wait_until(lambda: find("figure button").text == "Copied")
    find("#text").send_keys(Keys.CONTROL, "v")
    assert find("#text").get_property("value") == MARKUP


def test_code_in_a_list_item_may_hold_a_blank_line(browser, find, think):
    think("1. Run:\n   ```py\n   a\n\n   b\n   ```\n2. Done\n\nThe end")
    say(find, "a")
    assert texts(browser, "pre, li + li, .content > p") == ["a\n\nb", "Done", "The end"]


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(browser, find, think, slow_steps):
    think("<think>Hm.</think>" + "b" * 900)
    find("#settings summary").click()
    find("#temperature").send_keys("0.5")
    find("#text").send_keys("a", Keys.ENTER, "draft")
    wait_until(lambda: find(".assistant .content").text)
    browser.refresh()
    assert [find(name).get_property("value") for name in ("#text", "#temperature")] == [
        "draft",
        "0.5",
    ]
    assert find(".user").text == "a" and find(".assistant .content").text.startswith("b")
    assert find(".reasoning").get_property("textContent") == "Hm." and find(".retry").is_displayed()


def test_a_double_click_sends_once_and_the_readers_place_is_kept(
    browser, find, think, requests, slow_steps
):
    think("b" * 25)
    find("#text").send_keys("a")
    browser.execute_script("text.value = 'a\\n'.repeat(200)")
    ActionChains(browser).double_click(find("#send")).perform()
    wait_until(lambda: find(".assistant .content").text)
    browser.execute_script("log.scrollTop -= 60; window.place = log.scrollTop")
    wait_until(lambda: find("#send").is_displayed())
    assert (
        len(requests) == 1 and find(".assistant .content").get_property("textContent") == "b" * 25
    )
    assert browser.execute_script(
        "return log.scrollTop === place && document.activeElement === text"
    )


def test_a_chat_that_outgrows_the_context_can_go_on(browser, find, think):
    think("b")
    for letter in "xy":
        browser.execute_script(f"text.value = '{letter}'.repeat(600)")
        say(find, "")
    assert find(".error").text == "This chat is too long for the model."
    find(".shorten").click()
    wait_until(lambda: texts(browser, ".content") == ["y" * 600, "b"])


def test_a_wrong_key_is_called_wrong(browser, find, tiny):
    with threaded_server(tiny, {"api_key": ["secret"]}) as client:
        browser.get(str(client.base_url))
        find("#settings summary").click()
        find("#key").send_keys("guess")
        say(find, "a")
        assert "key is wrong" in find(".error").text
    find(".retry").click()
    wait_until(lambda: "cannot be reached" in find(".assistant").text)


def test_a_failing_proxy_is_explained_and_the_history_is_what_the_screen_shows(
    browser, find, thinker, think, requests
):
    faults = ["502", "cut", None]

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, thinker.get(self.path).content)

        def do_POST(self):
            body, fault = self.rfile.read(int(self.headers["content-length"])), faults.pop(0)
            if fault == "502":
                return self.reply(502, b"<h1>Bad Gateway</h1>")
            headers = {"content-type": "application/json"}
            events = thinker.post(self.path, content=body, headers=headers).content.split(b"\n\n")
            return self.reply(200, b"\n\n".join([*events[:3], b""] if fault else events))

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(body)

    think("bcde")
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{proxy.server_port}")
        say(find, "a")
        assert "error 502" in find(".error").text
        find(".retry").click()
        wait_until(lambda: "connection broke" in find(".assistant").text)
        say(find, "f")
        proxy.shutdown()
    assert texts(browser, ".content") == ["a", "bc", "f", "bcde"]
    assert thinker.prompt_text(requests[-1]) == "[user]a[assistant]bc[user]f[assistant]"
