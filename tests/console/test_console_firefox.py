"""A technician's main jobs in Firefox ESR, through WebDriver."""

import shutil

import pytest
from console_helpers import TIMEOUT_MS
from selenium import webdriver
from selenium.common import (
    ElementClickInterceptedException,
    ElementNotInteractableException,
    StaleElementReferenceException,
)
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from support.helpers import create_jpeg, encode_image, get_sample_counts, write_files
from support.trays import draw_tray


class FirefoxPage:
    """The console in a WebDriver session. Each method waits until it can act."""

    def __init__(self, driver):
        self.driver = driver
        transient_errors = (
            ElementClickInterceptedException,
            ElementNotInteractableException,
            StaleElementReferenceException,
        )
        self._wait = WebDriverWait(driver, TIMEOUT_MS / 1000, 0.1, transient_errors)

    def _apply_action(self, xpath, action):
        self._wait.until(lambda driver: action(driver.find_element(By.XPATH, xpath)) or True, xpath)

    def click_control(self, text):
        """Click the last link or button whose text contains `text`."""
        xpath = f"(//*[self::a or self::button][contains(., '{text}')])[last()]"
        self._apply_action(xpath, lambda element: element.click())

    def fill_field(self, title, text):
        xpath = f"//label[starts-with(., '{title}')]/*[self::input or self::textarea]"
        self._apply_action(xpath, lambda element: element.send_keys(text))

    def upload_files(self, paths):
        text = "\n".join(map(str, paths))
        self._apply_action("//input[@type='file']", lambda element: element.send_keys(text))

    def wait_for_text(self, text):
        self._apply_action(f'//body[not(main/@aria-busy)][contains(., "{text}")]', lambda _: None)


@pytest.fixture
def page(console):
    """Yield a logged-in page of a headless Firefox."""
    firefox_path, driver_path = map(shutil.which, ("firefox-esr", "geckodriver"))
    if not (firefox_path and driver_path):
        pytest.skip("requires firefox-esr and geckodriver on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox_path
    for argument in "--headless", "--width=500", "--height=900":
        options.add_argument(argument)
    # With an explicit path, Selenium downloads no driver and sends no statistics.
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as driver:
        driver.get(console.login_url)
        yield FirefoxPage(driver)


def test_main_jobs_succeed_in_firefox(client, page, tmp_path):
    files = {f"{seed}.jpg": create_jpeg("blueberries", seed) for seed in range(3)}
    paths = sorted(write_files(tmp_path, files).glob("*.jpg"))
    page.fill_field("Name of the dish", "blueberries")
    page.upload_files(paths)
    page.click_control("Teach 3 photos")
    page.wait_for_text("Recognised")

    page.click_control("Try")
    page.wait_for_text("Live camera")
    page.upload_files(paths[:1])
    page.wait_for_text("Closest photos of blueberries")

    page.click_control("Classes")
    page.wait_for_text("4 classes")
    page.click_control("blueberries")
    page.fill_field("Price", "2,5")
    page.driver.refresh()
    page.click_control("Save")
    page.wait_for_text("Set the attributes of 'blueberries'")

    page.click_control("Menus")
    page.click_control("Set today")
    page.fill_field("Dishes", "blueberries\nrice")
    page.click_control("Preview")
    page.click_control("Save menu")
    page.wait_for_text("Set the menu 'today'")

    client.correct(create_jpeg("pizza"), "salad")
    page.click_control("Review")
    page.click_control("Accept")
    page.wait_for_text("Nothing waits for review")
    page.click_control("Undo")
    page.wait_for_text("A customer disagrees")

    for link_text, expected_text in ("History", "Undid change"), ("Status", "Free on disk"):
        page.click_control(link_text)
        page.wait_for_text(expected_text)
    assert get_sample_counts(client) == {"blueberries": 3, "pizza": 4, "rice": 4, "salad": 4}
    assert [item.attributes.price for item in client.menu_items("today")] == ["2.50", ""]

    (tmp_path / "tray.jpg").write_bytes(encode_image(draw_tray("pizza", "salad")[0]))
    page.driver.execute_script("location.hash = 'teach?mode=tray'")
    page.wait_for_text("Photograph whole trays")
    page.upload_files([tmp_path / "tray.jpg"])
    page.click_control("Check tray 1")
    page.wait_for_text("2 items")
    canvas = page.driver.find_element(By.CLASS_NAME, "box-canvas")
    drag = webdriver.ActionChains(page.driver).move_to_element_with_offset(canvas, 40, 40)
    drag.click_and_hold().move_by_offset(60, 60).release().perform()
    page.click_control("rice")
    page.click_control("Done")
    page.click_control("Teach 1 tray")
    page.wait_for_text("Taught 1 tray")
    [tray] = client.samples("background")
    assert sorted(box.label for box in tray.boxes) == ["pizza", "rice", "salad"]
