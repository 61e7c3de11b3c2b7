"""Drives the page of `VIZ` in Chromium as a user would: by what it shows, with clicks and keys."""

import contextlib
import runpy
import textwrap

from playwright.sync_api import sync_playwright

from minitensor import Context
from test import tools


@contextlib.contextmanager
def chromium():
    tools.require("chromium")
    with sync_playwright() as playwright:
        program = tools.browser()
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


class Script:
    """A file that has been run under `VIZ`."""

    def __init__(self, path, source, **settings):
        self.lines = ["", *textwrap.dedent(source).strip().splitlines()]
        self.name, self.page = path.name, path.with_suffix(".html")
        path.write_text("\n".join(self.lines[1:]))
        with Context(VIZ=self.page, **{"DEV": "LLVM", **settings}):
            runpy.run_path(str(path))

    def place(self, text):
        """Of the one line that has this text."""
        (number,) = (at for at, line in enumerate(self.lines) if text in line)
        return f"{self.name}:{number}"

    def source(self, place):
        name, number = place.rsplit(":", 1)
        assert name == self.name
        return self.lines[int(number)].strip()


class Viewer:
    def __init__(self, browser, path, width=1280, height=760, scheme="light"):
        self.problems = []
        size = {"width": width, "height": height}
        self.page = browser.new_page(viewport=size, color_scheme=scheme, offline=True)
        self.page.set_default_timeout(20_000)
        self.page.on("pageerror", lambda error: self.problems.append(error.stack))
        self.page.on("console", lambda message: self.problems.append(message.text))
        self.page.on("request", lambda x: path.as_uri() in x.url or self.problems.append(x.url))
        self.page.goto(path.as_uri())

    def press(self, keys):
        for key in keys.split():
            self.page.keyboard.press(key)

    def filter(self, text):
        self.press("/")
        self.page.keyboard.type(text)

    def tab(self, name):
        self.page.get_by_role("tab", name=name, exact=True).click()

    def text(self, selector):
        return " ".join(self.page.locator(selector).inner_text().split())

    def rows(self, which=""):
        """The rows that are in sight, each as its cells that are, by their headers."""
        return self.page.locator(f".row{which}").evaluate_all(
            """rows => rows.filter(row => {
                const list = row.closest(".table").getBoundingClientRect();
                const own = row.getBoundingClientRect();
                return own.bottom > list.top + 30 && own.top < list.bottom;
            }).map(row => Object.fromEntries([...row.children].map((cell, at) => [
                row.closest(".table").firstChild.children[at].textContent.replace(/ [▴▾]/, ""),
                cell.checkVisibility() ? cell.textContent : null,
            ])))"""
        )

    @property
    def chosen(self):
        (row,) = self.rows("[aria-selected=true]")
        return row

    @property
    def title(self):
        return self.text(".details h2")

    @property
    def stack(self):
        """The details' calls, each as its line and what stands there."""
        frames = self.page.locator(".stack .frame")
        return frames.evaluate_all("xs => xs.map(x => [...x.children].map(y => y.textContent))")

    def boxes(self, selector):
        return self.page.locator(selector).evaluate_all(
            "xs => xs.map(x => x.getBoundingClientRect().toJSON())"
        )


def number(text):
    """Seconds or bytes, from a figure with its unit."""
    value, unit = text.split()
    return float(value) * {"µs": 1e-6, "ms": 1e-3, "s": 1, "B": 1, "kB": 1e3, "MB": 1e6}[unit]
