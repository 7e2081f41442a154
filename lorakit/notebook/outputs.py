"""The ranks' rich outputs in the notebook: identical ones once, different ones side by side."""

import base64
import html
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from IPython.display import display

from lorakit.notebook.cell import VIEW, Bundle, Report
from lorakit.ranks.failures import name_ranks

_IN_HTML = ("text/html", "image/svg+xml", "image/png", "image/jpeg")


def show(reports: Sequence[Report]) -> None:
    for bundles in zip_longest(*(report.displayed for report in reports)):
        _one_by_one(_group(bundles), len(reports))
    groups = _group([report.value for report in reports])
    if len(groups) > 1 and all(len(bundle) == 1 or bundle.keys() & _IN_HTML for _, bundle in groups):
        display(_side_by_side(groups), raw=True)
    else:
        _one_by_one(groups, len(reports))
    if reports[0].for_kernel is not None:
        display(reports[0].for_kernel)


def _group(bundles: Sequence[Bundle | None]) -> list[tuple[list[int], Bundle]]:
    groups: list[tuple[list[int], Bundle]] = []
    for rank, bundle in enumerate(bundles):
        if bundle:
            same = next((ranks for ranks, other in groups if _looks(other) == _looks(bundle)), None)
            if same is None:
                groups.append(([rank], bundle))
            else:
                same.append(rank)
    return groups


def _looks(bundle: Bundle) -> Bundle:
    if VIEW in bundle:
        return {VIEW: bundle["text/plain"]}
    # The text beside a rich form is often just an address in memory.
    return {kind: data for kind, data in bundle.items() if kind != "text/plain"} or bundle


def _one_by_one(groups: list[tuple[list[int], Bundle]], size: int) -> None:
    for ranks, bundle in groups:
        if len(ranks) < size:
            print(f"[{name_ranks(ranks)}]")
        display(bundle.get(VIEW, bundle), raw=VIEW not in bundle)


def _side_by_side(groups: list[tuple[list[int], Bundle]]) -> Bundle:
    texts, columns = [], []
    for ranks, bundle in groups:
        label = name_ranks(ranks)
        texts.append(textwrap.indent(bundle.get("text/plain", ""), f"[{label}] "))
        columns.append(f'<div style="flex:0 1 auto;overflow-x:auto"><b>{label}</b><br>{_html(bundle)}</div>')
    page = f'<div style="display:flex;flex-wrap:wrap;gap:0.5em 2em">{"".join(columns)}</div>'
    return {"text/plain": "\n".join(texts), "text/html": page}


def _html(bundle: Bundle) -> str:
    kind = next((kind for kind in _IN_HTML if kind in bundle), "text/plain")
    data: Any = bundle.get(kind, "")
    if kind == "text/plain":
        return f"<pre>{html.escape(data)}</pre>"
    if kind in ("image/png", "image/jpeg"):
        encoded = data if isinstance(data, str) else base64.b64encode(data).decode()
        return f'<img src="data:{kind};base64,{encoded}">'
    return data
