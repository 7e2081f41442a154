"""A real JupyterLab and Notebook 7 on loopback, and Chromium with no way to anywhere else."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest

from lorakit.compat.versions import release

PATIENCE = 180_000  # Milliseconds. Tests wait for what they expect, and fail only if it never comes.
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # Cells out of sight are in the page too.
}


class Lab:
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"

    def __init__(self, folder, url, token, page):
        self.folder, self.page, self._url, self._token = folder, page, url, token
        self.outside_requests = []
        page.set_default_timeout(PATIENCE)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), self._refuse)

    def open(self, name, cells=None, app="lab"):
        """Open a notebook in a fresh page of `app`, after writing it from any code in `cells`."""
        if cells is not None:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            code = [nbformat.v4.new_code_cell(cell) for cell in cells]
            nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), self.folder / name)
        route = {"lab": f"lab/workspaces/{secrets.token_hex(4)}/tree", "notebook": "notebooks"}[app]
        self.page.goto(f"{self._url}{route}/{name}?token={self._token}")
        self.until(f"{self.kernel}?.status == 'idle'")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def save_and_reload(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        self.page.reload()
        self.until(f"{self.kernel}?.connectionStatus == 'connected'")

    def trust(self):
        """JupyterLab asks before a button runs a command, unless every cell is trusted or has been run."""
        self.page.evaluate(
            "cells => { for (let at = 0; at < cells.length; at++) cells.get(at).trusted = true }",
            self.page.evaluate_handle("jupyterapp.shell.currentWidget.model.cells"),
        )

    def until(self, condition):
        self.page.wait_for_function(condition, polling=100)

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def cell(self, code):
        """The first code cell whose source holds `code`."""
        cells = self.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
        index = next(i for i, c in enumerate(cells) if c["cell_type"] == "code" and code in c["source"])
        return Cell(self, index)

    def save_and_shut_down(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")

    def _refuse(self, route):
        self.outside_requests.append(route.request.url)
        route.abort()


class Cell:
    def __init__(self, lab, index):
        self._lab, self._model = lab, f"jupyterapp.shell.currentWidget.model.cells.get({index})"
        self._index = index
        self.area = lab.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea").first
        self.live, self.static = self.area.locator(".lk-live"), self.area.locator(".lk-static")
        #: Of the drawing that the reader sees.
        self.title = self.area.locator(".lk-title:visible")
        self.status = self.area.locator(".lk-status:visible")
        self.stop = self.area.get_by_role("button", name="Stop")

    def start(self):
        self._lab.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {self._index}")
        self._lab.command("notebook:run-cell")
        return self

    def finish(self):
        assert [output for output in self.outputs() if output["output_type"] == "error"] == []
        return self

    def tab(self, name):
        self.area.locator(".lk-tabs:visible").get_by_label(name, exact=True).check()

    def button(self, label):
        """The button of a saved frame."""
        return self.area.locator(".lk-frames > form:visible").get_by_label(label)

    def outputs(self):
        self._lab.until(f"{self._model}.executionCount !== null")
        return self._lab.page.evaluate(f"{self._model}.outputs.toJSON()")


@pytest.fixture(scope="session")
def jupyter_server(tmp_path_factory):
    folder, home, token = (
        tmp_path_factory.mktemp("notebooks"),
        tmp_path_factory.mktemp("home"),
        secrets.token_hex(),
    )
    for plugin, settings in SETTINGS.items():
        file = home / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    places = {f"JUPYTER_{kind.upper()}_DIR": str(home / kind) for kind in ("config", "data", "runtime")}
    options = (
        f"--no-browser --allow-root --ip=127.0.0.1 --port=0 --IdentityProvider.token={token} "
        "--LabApp.expose_app_in_browser=True --JupyterNotebookApp.expose_app_in_browser=True"
    )
    if release("jupyterlab") >= (4,):
        options += " --LabApp.extension_manager=readonly"
    with open(home / "log", "w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options.split()]
        environment = os.environ | places | {"IPYTHONDIR": str(home / "ipython")}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:[1-9]\d*/", (home / "log").read_text())):
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.1)
        yield folder, address[0], token
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def lab(jupyter_server):
    from playwright.sync_api import expect, sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the browser tests need Chromium on PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.on("dialog", lambda dialog: dialog.accept())  # Leaving a notebook that is not saved.
        yield Lab(*jupyter_server, page)
        browser.close()
