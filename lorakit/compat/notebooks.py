"""What differs in the IPython 7 and ipykernel 6 of hosted notebooks. Nothing is patched."""

import contextvars
import sys
from collections.abc import Callable
from typing import Any


def cell_label(filename: str) -> str | None:
    """A label such as `Cell In[3]` for a cell's temporary file. IPython 7 has none, and shows the file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell.compile, "format_code_name"):
        return None
    label = shell.compile.format_code_name(filename)
    return label and " ".join(label)


def writer_to_this_cell(stream: Any) -> Callable[[str], None]:
    """A function with which any thread can write to a kernel's stream, in the cell that is running now."""
    # ipykernel keeps the current cell in a context variable, which other threads don't inherit.
    context, cell = contextvars.copy_context(), stream.parent_header
    if hasattr(stream, "set_thread_parent"):
        context.run(stream.set_thread_parent, cell)

    def write(text: str) -> None:
        if stream.parent_header == cell:
            stream.write(text)
        else:  # In ipykernel 6.17, all threads write to the latest cell.
            content = {"name": stream.name, "text": text}
            stream.session.send(stream.pub_thread, "stream", content, parent=cell, ident=stream.topic)

    return lambda text: context.copy().run(write, text)
