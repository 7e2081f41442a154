"""Drive a real Jupyter kernel from a test.

with Kernel(cwd=tmp_path) as kernel:
    kernel.run("import lorakit as lk")                   # fails the test if the cell raises
    assert kernel.value("lk.launch(lk.rank)") == [0, 1]
    assert kernel.run("1 / 0", check=False).error == "ZeroDivisionError"
    cell = kernel.start("slow()")
    kernel.until_printed(cell, "started")
    kernel.interrupt()
    kernel.finish(cell)
"""

import ast
import os
import queue
import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from jupyter_client import KernelManager


@dataclass
class Cell:
    """What a cell has shown so far. Output that arrives later is added while other cells are awaited."""

    stdout: str = ""
    stderr: str = ""
    outputs: list[dict] = field(default_factory=list)  # MIME bundles: displays and the result, in order.
    error: str | None = None  # The exception's class name.
    traceback: str = ""
    messages: list[dict] = field(default_factory=list)
    done: bool = False

    @property
    def text(self):
        """Everything that a reader sees as text."""
        shown = [bundle.get("text/plain", "") for bundle in self.outputs]
        return "\n".join(filter(None, [self.stdout, self.stderr, *shown, self.traceback]))

    def add(self, message):
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind in ("display_data", "execute_result"):
            self.outputs.append(content["data"])
        elif kind == "error":
            self.error = content["ename"]
            self.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
        elif kind == "status" and content["execution_state"] == "idle":
            self.done = True


class Kernel:
    """A kernel of this Python, started in `cwd` with `env` added to the environment."""

    def __init__(self, *, cwd=None, env=None):
        self._cells = defaultdict(Cell)
        self.manager = KernelManager(kernel_name="python3")
        # ipykernel stops capturing the process's own stdout when it sees that pytest is running.
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=cwd and str(cwd), env=inherited | (env or {}))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def start(self, code):
        """Send a cell, and return without waiting for it."""
        return self._cells[self.client.execute(code, stop_on_error=False)]

    def finish(self, cell, *, timeout=120):
        self.until(lambda: cell.done, timeout=timeout, cell=cell)
        return cell

    def run(self, code, *, check=True, timeout=120):
        cell = self.finish(self.start(code), timeout=timeout)
        assert not (check and cell.error), cell.text
        return cell

    def value(self, expression, *, timeout=120):
        """The value of an expression whose `repr` is a literal."""
        cell = self.run(f"print('\\0' + repr({expression}) + '\\0')", timeout=timeout)
        return ast.literal_eval(cell.stdout.split("\0")[1])

    def until_printed(self, cell, text, *, timeout=120):
        self.until(lambda: text in cell.text, timeout=timeout, cell=cell)

    def until(self, condition, *, timeout=120, cell=None):
        """Take in the kernel's output until `condition()` holds."""
        deadline = time.monotonic() + timeout
        while not condition():
            shown = cell.text[-2000:] if cell else ""
            assert time.monotonic() < deadline, f"Still waiting after {timeout} s.\n{shown}"
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                assert self.manager.is_alive(), f"The kernel died.\n{shown}"
            else:
                self._cells[message["parent_header"].get("msg_id")].add(message)

    def interrupt(self):
        """As Jupyter's stop button does it: SIGINT to the kernel's whole process group."""
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
