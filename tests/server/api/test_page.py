"""The chat page, in headless Chromium."""

import itertools
import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from corelm.model.run.runner import Runner
from corelm.server.api.page import routes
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
    options.add_argument("--host-resolver-rules=MAP *.example 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def find(browser, thinker):
    """Opens the page in a new tab, with nothing saved."""
    old_tabs = browser.window_handles
    browser.switch_to.new_window("tab")
    new_tab = browser.current_window_handle
    for tab in old_tabs:
        browser.switch_to.window(tab)
        browser.close()
    browser.switch_to.window(new_tab)
    browser.execute_cdp_cmd(
        "Storage.clearDataForOrigin", {"origin": str(thinker.base_url), "storageTypes": "all"}
    )
    browser.get(str(thinker.base_url))
    return lambda selector: browser.find_elements("css selector", selector)[-1]


def say(find, text):
    find("#text").send_keys(text, Keys.ENTER)
    wait_until(lambda: find("#send").is_displayed())


def press(find, selector):
    find(selector).click()
    wait_until(lambda: find("#send").is_displayed())


def fill(browser, field, value):
    script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
    browser.execute_script(script, browser.find_element("id", field), value)


def value(find, selector):
    return find(selector).get_property("value")


def texts(browser, selector):
    """Read in one step, because formatting replaces nodes."""
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.innerText)"
    return [text.strip() for text in browser.execute_script(script, selector)]


def wait_for_format(browser):
    wait_until(lambda: not any(texts(browser, ".plain")))


def pasted(browser, find):
    fill(browser, "text", "")
    find("#text").send_keys(Keys.CONTROL, "v")
    return value(find, "#text")


def open_tab(browser):
    url = browser.current_url
    browser.switch_to.new_window("tab")
    browser.get(url)
    return browser.current_window_handle


def saved_titles(browser, find):
    find("#chats summary").click()
    wait_until(lambda: texts(browser, "#saved .open"))
    return texts(browser, "#saved .open")


def test_text_stays_text_and_reasoning_is_folded(browser, find, think):
    think(f"<think>{MARKUP}</think>{MARKUP}")
    say(find, MARKUP)
    wait_for_format(browser)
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
    assert "cut off by Most tokens" in find(".assistant .note").text
    prompt = thinker.prompt_text(requests[1])
    assert prompt == "[user]a[assistant]Many[user]b[assistant]"
    find("#temperature").send_keys("9")
    say(find, "c")
    assert "Temperature must be" in find(".error").text and "Settings" in find(".error").text


def test_stop(find, think, thinker, slow_steps):
    think("a" * 900)
    find("#text").send_keys("Hi", Keys.ENTER)
    wait_until(lambda: find(".assistant .content").text)
    find("#stop").click()
    wait_until(lambda: thinker.worker.engine.is_idle and "stopped" in find(".note").text, 5)


def test_markdown_is_rendered_and_code_can_be_copied(browser, find, think):
    think(f"## Plan\n1. **one**\n   - `two`\n2. [x](javascript:alert)\n\n```html\n{MARKUP}\n```")
    say(find, "a")
    wait_for_format(browser)
    assert texts(browser, ".content h2, ol > li > strong, li li code, pre") == [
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
    wait_for_format(browser)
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


def test_a_chat_that_outgrows_the_context_can_go_on(browser, find, think, thinker, requests):
    think("b")
    for letter in "xy":
        browser.execute_script(f"text.value = '{letter}'.repeat(600)")
        say(find, "")
    assert find(".error").text == "This chat is too long for the model."
    press(find, ".shorten")
    assert thinker.prompt_text(requests[-1]) == f"[user]{'y' * 600}[assistant]"
    browser.refresh()
    assert texts(browser, ".content") == ["x" * 600, "b", "y" * 600, "b"]
    assert texts(browser, ".omitted .content") == ["x" * 600, "b"]
    find(".omitted .include").click()
    say(find, "z")
    assert not texts(browser, ".omitted") and "This chat is too long" in find(".error").text


def test_a_wrong_key_is_called_wrong(browser, find, tiny):
    with threaded_server(tiny, {"api_key": ["secret"]}) as client:
        browser.get(str(client.base_url))
        find("#settings summary").click()
        find("#key").send_keys("guess")
        say(find, "a")
        assert "key is wrong" in find(".error").text
    find(".retry").click()
    wait_until(lambda: "cannot be reached. Start it again" in find(".assistant").text)


def test_a_failing_proxy_is_explained_and_the_history_is_what_the_screen_shows(
    browser, find, thinker, think, requests
):
    faults = ["502", "cut", None]

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, thinker.get(self.path).content)

        def do_POST(self):
            if self.path == "/markdown":
                return self.reply(404, b"")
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


def test_an_idle_tab_overwrites_nothing(browser, find, think):
    think("b")
    first, reloaded, closed = browser.current_window_handle, open_tab(browser), open_tab(browser)
    browser.switch_to.window(first)
    fill(browser, "system", "Be brief.")
    say(find, "a")
    browser.switch_to.window(closed)
    browser.close()
    for tab in (reloaded, first):
        browser.switch_to.window(tab)
        browser.refresh()
        assert (texts(browser, ".content"), value(find, "#system")) == (["a", "b"], "Be brief.")


def test_two_tabs_that_go_on_from_one_chat_each_keep_their_own(browser, find, think):
    think("b")
    say(find, "a")
    tabs = {"one": browser.current_window_handle, "two": open_tab(browser)}
    for word, tab in tabs.items():
        browser.switch_to.window(tab)
        fill(browser, "system", word)
        say(find, word)
    for word, tab in tabs.items():
        browser.switch_to.window(tab)
        browser.refresh()
        assert (texts(browser, ".user"), value(find, "#system")) == (["a", word], word)
    open_tab(browser)
    assert saved_titles(browser, find) == ["a", "a"] and texts(browser, ".user") == ["a", "two"]
    find("#saved .open").click()
    assert texts(browser, ".user") == ["a", "one"]


def test_a_chat_that_version_0_1_0_saved_opens_whole(browser, find, think, thinker, requests):
    reply = {"role": "assistant", "reasoning": "Hm.", "note": "2 tokens", "isOpen": False}
    turns = [
        {"role": "user", "content": "a"},
        reply | {"content": "**b**"},
        {"role": "user", "content": "c"},
        reply | {"content": "d", "isContextFull": False, "error": "The connection broke."},
    ]
    fields = {"text": "e", "system": "s", "temperature": "0.5", "top_p": "0.9"}
    fields |= {"max_tokens": "7", "thinking": "medium"}
    saved = json.dumps({"turns": turns, "fields": fields})
    browser.execute_script("localStorage.setItem('corelm', arguments[0])", saved)
    browser.refresh()
    wait_for_format(browser)
    assert texts(browser, ".content") == ["a", "b", "c", "d"] and texts(browser, "strong") == ["b"]
    assert texts(browser, ".note") == ["2 tokens", "The connection broke."]
    assert find(".reasoning").get_property("textContent") == "Hm." and find(".retry").is_displayed()
    assert {name: value(find, f"#{name}") for name in fields} == fields
    think("f")
    say(find, "")
    assert "[user]a[assistant]**b**[user]c[assistant]d[user]e" in thinker.prompt_text(requests[0])
    open_tab(browser)
    assert saved_titles(browser, find) == ["a"] and texts(browser, ".user") == ["a", "c", "e"]


def test_a_full_storage_is_reported_and_the_chat_goes_on(browser, find, think):
    think("b")
    browser.execute_script(
        "for (let size = 1 << 23; size; size >>= 1) "
        "try { localStorage.setItem(size, 'x'.repeat(size)) } catch {}"
    )
    say(find, "a")
    assert "storage is full" in find("#unsaved").text
    find("#clear").click()
    find("#undo").click()
    assert texts(browser, ".content") == ["a", "b"]
    browser.execute_script("localStorage.clear()")
    find("#text").send_keys("c")
    assert not find("#unsaved").is_displayed()


def go_offline(browser, is_offline=True):
    browser.execute_cdp_cmd("Network.enable", {})
    browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*"] if is_offline else []})


def test_a_failed_question_stays_when_another_is_sent(browser, find, think, thinker, requests):
    think("b")
    go_offline(browser)
    say(find, "lost?")
    go_offline(browser, False)
    say(find, "a")
    assert thinker.prompt_text(requests[0]) == "[user]a[assistant]"
    browser.refresh()
    assert texts(browser, ".user") == ["lost?", "a"]
    find("#text").send_keys("draft")
    find(".omitted .edit").click()
    assert value(find, "#text") == "draft\n\nlost?"


def test_retry_keeps_the_partial_reply(browser, find, think, thinker, slow_steps):
    think("<think>Hm.</think>*b* " + "b" * 900)
    find("#text").send_keys("a", Keys.ENTER)
    wait_until(lambda: "bb" in texts(browser, ".content")[-1])
    browser.refresh()
    wait_for_format(browser)
    partial = find(".assistant .content").text
    go_offline(browser)
    press(find, ".retry")
    assert "cannot be reached" in find(".error").text
    assert find(".assistant .content").text == partial
    go_offline(browser, False)
    wait_until(lambda: thinker.worker.engine.is_idle)
    think("c")
    press(find, ".retry")
    browser.refresh()
    find(".attempt summary").click()
    assert find(".attempt div").text == f"Hm.\n\n*b*{partial[1:]}"
    assert texts(browser, ".content") == ["a", "c"]


@pytest.mark.parametrize(
    ("system", "message", "cause"),
    [
        (0, 2000, "This message is too long"),
        (0, 1_000_000, "This message is too long"),
        (2000, 1, "The system prompt is too long for the model. Shorten it under Settings"),
        (600, 600, "Together, the system prompt and this message"),
    ],
)
def test_what_is_too_long_is_blamed(browser, find, think, system, message, cause):
    think("b")
    for letter in "xyz":
        say(find, letter)
    fill(browser, "system", "s" * system)
    fill(browser, "text", "m " * (message // 2) + "m")
    press(find, "#send")
    assert cause in find(".error").text and not find(".shorten").is_displayed()
    fill(browser, "system", "")
    say(find, "a")
    assert texts(browser, "article:not(.omitted) .content") == [*"xbybzbab"]


def test_new_chat_and_delete_can_be_undone(browser, find, think):
    think("b")
    say(find, "a")
    ActionChains(browser).double_click(find("#clear")).perform()
    assert not texts(browser, "article")
    find("#undo").click()
    assert texts(browser, ".content") == ["a", "b"]
    find("#clear").click()
    say(find, "c")
    browser.refresh()
    assert saved_titles(browser, find) == ["c", "a"]
    ActionChains(browser).double_click(find("#saved :first-child .delete")).perform()
    assert texts(browser, "#saved .open") == ["a"] and not texts(browser, "article")
    find("#undo").click()
    assert texts(browser, "#saved .open") == ["c", "a"] and texts(browser, ".user") == ["c"]
    find("#saved .delete").click()
    assert '"a"' not in browser.execute_script("return Object.values(localStorage).join()")


def test_new_chat_stops_a_reply_and_keeps_it(browser, find, think, thinker, slow_steps):
    think("b" * 900)
    find("#text").send_keys("a", Keys.ENTER)
    wait_until(lambda: texts(browser, ".content")[-1])
    find("#clear").click()
    wait_until(lambda: thinker.worker.engine.is_idle, 5)
    assert not texts(browser, "article")
    find("#undo").click()
    assert texts(browser, ".content")[-1].startswith("b") and "stopped" in find(".note").text


@pytest.mark.parametrize(
    ("reply", "selector", "expected"),
    [
        ("x**2 + y**2 and a*b*c", ".assistant p", ["x**2 + y**2 and a*b*c"]),
        ("1. a\n   - b\n\n   c\n2. d\n   1. e", ".content > ol > li + li li", ["e"]),
        ("1. a\n- b\n2. c", "ul li, ol[start='2'] li", ["b", "c"]),
        ("```print(1)```\nDone", ".assistant p:has(code)", ["print(1)\nDone"]),
        ("```python print(1)", "figcaption span", ["python print(1)"]),
        ("| a | b |\n|---|--:|\n| 1 | 2 |", "th, td", ["a", "b", "1", "2"]),
        ("[a](https://b.example) ![c](/health)", "img, a[target=_blank][rel=noreferrer]", ["a"]),
    ],
)
def test_commonmark(browser, find, think, reply, selector, expected):
    think(reply)
    say(find, "a")
    wait_for_format(browser)
    assert texts(browser, selector) == expected


def test_a_reply_that_cannot_be_formatted_is_shown_as_typed(browser, find, think):
    think(reply := "> " * 60 + f"**a**\n  {MARKUP}")
    browser.execute_cdp_cmd("Network.enable", {})
    browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/markdown"]})
    say(find, "a")
    assert texts(browser, ".assistant .content") == [reply]
    go_offline(browser, False)
    browser.refresh()
    is_refused = "return performance.getEntries().some(entry => entry.responseStatus == 400)"
    wait_until(lambda: browser.execute_script(is_refused))
    assert texts(browser, ".assistant .content") == [reply]


@pytest.mark.parametrize(("cpu_seconds", "pause"), [(0, 0.25), (0.03, 1.5)])
def test_formatting_is_paced_by_its_cost(
    browser, find, think, slow_steps, monkeypatch, cpu_seconds, pause
):
    times, to_html = [], routes.to_html

    def costly(text):
        times.append(time.monotonic())
        end = time.thread_time() + cpu_seconds
        while time.thread_time() < end:
            pass
        return to_html(text)

    monkeypatch.setattr(routes, "to_html", costly)
    think("- a\n" * 15)
    say(find, "a")
    wait_until(lambda: texts(browser, ".content li") == ["a"] * 15)
    assert 2 < len(times) <= 3 + (times[-1] - times[0]) / pause


def test_a_key_is_sent_as_typed_and_a_stray_character_is_named(browser, find, tiny, script):
    script("**b**")
    with threaded_server(tiny, {"api_key": ["s\u00e9same"]}) as client:
        browser.get(str(client.base_url))
        wait_until(lambda: "Enter the server's API key" in find("#unreachable").text)
        fill(browser, "key", "\u201csecret\u201d")
        say(find, "a")
        assert "key is wrong. It holds the character \u201c" in find(".error").text
        fill(browser, "key", " s\u00e9same ")
        press(find, ".retry")
        wait_until(lambda: texts(browser, "strong, #model") == ["tiny", "b"])


def test_a_refused_origin_names_the_flag(browser, find, thinker):
    browser.get(f"http://chat.example:{thinker.port}")
    say(find, "a")
    assert "--allowed-origins" in find(".error").text


@pytest.mark.parametrize("clicks", [2, 3])
def test_a_double_click_on_stop_only_stops(browser, find, think, requests, slow_steps, clicks):
    think("b" * 900)
    find("#text").send_keys("a", Keys.ENTER, "draft")
    wait_until(lambda: texts(browser, ".content")[-1])
    actions = ActionChains(browser).move_to_element(find("#stop"))
    for _ in range(clicks):
        actions.click()
    actions.perform()
    assert "stopped" in find(".note").text
    assert value(find, "#text") == "draft" and texts(browser, ".user") == ["a"]


def test_code_can_be_copied_while_it_streams(browser, find, think, slow_steps, monkeypatch):
    think("a\n\n" * 14 + "```\n" + "b\n" * 400)
    is_pressed, steps, run = threading.Event(), itertools.count(), Runner.run

    def wait_in_the_code(*arguments):
        if next(steps) == 50:
            is_pressed.wait(30)
        return run(*arguments)

    monkeypatch.setattr(Runner, "run", wait_in_the_code)
    find("#text").send_keys("a", Keys.ENTER)
    wait_until(lambda: texts(browser, "pre code") == ["b\nb"])
    assert browser.execute_script("return log.scrollTop > 0")  # the page is following the reply
    ActionChains(browser).click_and_hold(find("figure button")).perform()
    is_pressed.set()
    [before] = texts(browser, "pre code")
    wait_until(lambda: len(texts(browser, "pre code")[0]) > len(before) + 8)
    ActionChains(browser).release().perform()
    wait_until(lambda: find("figure button").text == "Copied", 5)
    assert (code := pasted(browser, find)).startswith(before) and set(code) == set("b\n")
    press(find, "#stop")


def test_on_a_phone_copy_is_clear_of_the_code_and_works_without_https(browser, find, think):
    think(f"```\n{(code := 'wide ' * 30)}\n```\n\n{'|column' * 12}\n{'|-' * 12}")
    screen = {"width": 360, "height": 640, "deviceScaleFactor": 2, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_script("delete Navigator.prototype.clipboard")
    say(find, "a")
    wait_for_format(browser)
    button = find("figure button").rect
    assert button["y"] + button["height"] <= find("pre").rect["y"]
    assert browser.execute_script("return innerWidth == 360 && log.scrollWidth == log.clientWidth")
    find("figure button").click()
    assert pasted(browser, find) == code


def test_the_end_stays_in_view_when_the_log_loses_room(browser, find, think):
    think("b")
    fill(browser, "text", "a\n" * 50)
    say(find, "")
    wait_for_format(browser)
    find("#settings summary").click()
    fill(browser, "text", "c\n" * 4)
    below = "return log.scrollHeight - log.scrollTop - log.clientHeight"
    wait_until(lambda: browser.execute_script(below) < 4, 5)
