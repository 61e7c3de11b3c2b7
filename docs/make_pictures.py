"""Takes the pictures in `debugging.md`. Run it from the project's folder, on an idle machine."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

EXAMPLE = "examples/train_gpt.py --devices 2 --steps 60 --batch 4 --layers 2 --sample 1"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "page.html")
        subprocess.run(
            [sys.executable, *EXAMPLE.split()], env=os.environ | {"VIZ": str(path)}, check=True
        )
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.goto(f"{path.as_uri()}#view=timeline")
        page.screenshot(path="docs/viz.png")
        page.get_by_label("Filter").fill("matmul_grad_512x128")
        page.get_by_role("tab", name="Graph").click()
        page.get_by_role("tab", name="lower to devices").click()
        page.emulate_media(color_scheme="dark")
        page.screenshot(path="docs/viz-graph.png")


if __name__ == "__main__":
    main()
