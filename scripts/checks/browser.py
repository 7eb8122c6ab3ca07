"""The console in headless Chromium. Screenshots go to `target/screenshots`."""

import shutil
import time

from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from lab import REPOSITORY, Lab, until

from .shop import TOKEN, Shop

SCREENSHOTS = REPOSITORY / "target/screenshots"
MARKUP = "<img src=x onerror=alert(1)>"


class Page:
    def __init__(self, lab: Lab, url: str) -> None:
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium") or ""
        for flag in ["headless", "no-sandbox", "disable-background-networking", "hide-scrollbars"]:
            options.add_argument(f"--{flag}")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
        lab.callback(self.driver.quit)
        self.driver.get(url)

    def await_text(self, text: str) -> None:
        until(
            f"the page says {text!r}", lambda: text in self.driver.find_element(By.TAG_NAME, "body").text, 20
        )

    def type(self, *keys: str) -> None:
        ActionChains(self.driver).send_keys(*keys).perform()

    def tab_to(self, name: str) -> None:
        def has_focus() -> bool:
            self.type(Keys.TAB)
            try:
                return self.driver.switch_to.active_element.accessible_name == name
            except StaleElementReferenceException:
                # An update took it away between the two questions.
                return False

        until(f"{name!r} has the focus", has_focus, 20, 0)

    def press(self, name: str, confirming: str = "") -> None:
        self.tab_to(name)
        self.type(Keys.ENTER)
        if confirming:
            self.await_text(confirming)
            self.type(Keys.TAB, Keys.ENTER)

    def photograph(self, name: str, width: int = 1280) -> None:
        SCREENSHOTS.mkdir(parents=True, exist_ok=True)
        self.driver.set_window_size(width, 800)
        self.driver.execute_script("document.activeElement.blur()")
        self.driver.set_window_size(width, self.driver.find_element(By.TAG_NAME, "body").size["height"] + 140)
        self.driver.save_screenshot(SCREENSHOTS / f"{name}.png")
        parts = self.driver.find_elements(By.CSS_SELECTOR, "html, section > div")
        if any(part.get_property("scrollWidth") != part.get_property("clientWidth") for part in parts):
            raise RuntimeError(f"at {width} px, something is wider than its place")


def console(lab: Lab) -> None:
    """The console works by keyboard, shows users' text as text, and says when it has lost its node"""
    shop, queue = Shop(lab), "/v1/queues/receipts"
    page = Page(lab, shop.api)
    page.await_text("needs its API token")
    page.type("wrong", Keys.ENTER)
    page.await_text("was refused")
    page.type(TOKEN, Keys.ENTER)
    page.await_text("members own keys")
    page.tab_to("Key")
    page.type("alice", Keys.ENTER)
    page.await_text("“alice” belongs to n3")

    shop.buy("alice", 2, "1041")
    shop.buy("bob", 40, "1042")
    page.await_text("not enough money")
    page.press("Pause receipts", confirming="on every member?")
    page.await_text("cluster hold")
    stuck = {
        "name": "reserve",
        "input": {"pear": 1},
        "compensation": {"path": "/internal/warehouse/recall", "key": "main"},
    }
    stuck["action"] = {"path": "/internal/warehouse/take", "key": "main"}
    charge = {
        "name": "charge",
        "input": {"money": 999},
        "action": {"path": "/internal/account/take", "key": "carol"},
    }
    shop.ask("PUT", "/v1/sagas/carol-1043", {"steps": [stuck, charge]})
    for second in range(8):
        events = [
            {"key": f"user-{number}", "data": {"pear": number + 1}} for number in range(20 + 5 * second)
        ]
        first = shop.ask("POST", f"{queue}/batch", {"events": events})["events"][0]["seq"]
        time.sleep(1)
    shop.ask("POST", f"{queue}/dead-letters", {"seq": first})
    page.await_text("an operator made it a dead letter")
    page.photograph("light")
    page.press("Light or dark")
    page.photograph("dark")
    page.photograph("narrow", 500)

    page.press(f"Retry event {first} of receipts")
    page.press("Resume receipts")
    until(
        "the queue has drained",
        lambda: shop.ask("GET", queue)["depth"] == shop.ask("GET", queue)["dead_letters"] == 0,
    )
    page.press("Skip the saga carol-1043", confirming="stays done")
    page.await_text("reserve: skipped")
    successor = next(
        node
        for node in shop.ask("GET", "/v1/roles/primary")["candidates"]
        if node != shop.ask("GET", "/v1/roles/primary")["leader"]
    )
    page.press(f"Transfer to {successor} the role primary", confirming="Transfer the role")
    until("the role has moved", lambda: shop.ask("GET", "/v1/roles/primary")["leader"] == successor)
    page.press("Drain n2")
    page.type(Keys.ESCAPE)
    assert not shop.ask("GET", "/v1/members/n2")["draining"]
    page.press("Drain n2", confirming="Its keys and roles move")
    page.await_text("draining")

    shop.ask("POST", f"{queue}/pause")
    shop.ask(
        "POST",
        f"{queue}/dead-letters",
        {"seq": shop.ask("POST", f"{queue}/events", {"key": MARKUP, "data": 10**20 + 1})["seq"]},
    )
    page.await_text(f"{MARKUP} {10**20 + 1}")
    assert not page.driver.find_elements(By.CSS_SELECTOR, "main img")
    complaints = [
        entry
        for entry in page.driver.execute("getLog", {"type": "browser"})["value"]
        if "401" not in entry["message"]
    ]
    assert not complaints, complaints
    shop.process.kill()
    page.await_text("has lost its node")
