"""The chat page, in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from tests.servers import wait_until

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
