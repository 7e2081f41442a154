"""Examples as the model sees them, as text and as HTML."""

from base64 import b64encode
from dataclasses import dataclass, replace
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING

from lorakit.checks import require_count
from lorakit.data.prepare import prepare
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError
from lorakit.files import StrPath
from lorakit.models.pretrained import Pretrained
from lorakit.tasks.encoder import Picture, Token

if TYPE_CHECKING:
    from lorakit.data.data import Data

_SHOWN_TOKENS = 400
# Tints and the page's own text colour, so that both light and dark themes read well.
_PICTURE_STYLE = "margin-right:4px;min-width:96px;image-rendering:pixelated"
_STYLES = {
    False: "background:rgba(128,128,128,.14)",
    True: "background:rgba(0,158,115,.3);border-bottom:2px solid #009e73",
}


@dataclass(frozen=True, repr=False)
class Preview:
    """`examples` holds each example's tokens; `notes` and `counts` describe all the rows."""

    examples: list[list[Token]]
    notes: list[str]
    counts: dict[str, dict[str, int]]

    def __repr__(self) -> str:
        lines = [self._summary("are in ⟦brackets⟧")]
        for example in map(_shortened, self.examples):
            runs = [(loss, "".join(t.text for t in run)) for loss, run in groupby(example, lambda t: t.loss)]
            lines.append("".join(f"⟦{text}⟧" if loss else text for loss, text in runs))
        return "\n\n".join(lines + self.notes)

    def _repr_html_(self) -> str:
        parts = [f"<p>{escape(self._summary('are underlined in green'))}</p>"]
        for example in map(_shortened, self.examples):
            pictures = [b64encode(each.jpeg).decode() for each in example if isinstance(each, Picture)]
            parts += [
                f'<img alt="the picture" style="{_PICTURE_STYLE}" src="data:image/jpeg;base64,{each}">'
                for each in pictures
            ]
            spans = "".join(
                f'<span style="margin-right:1px;{_STYLES[loss]}">{escape(text)}</span>'.replace("\n", "↵\n")
                for text, loss in example
            )
            parts.append(f'<pre style="white-space:pre-wrap;line-height:1.7;margin:0 0 1em">{spans}</pre>')
        parts += [f"<p>{escape(note)}</p>" for note in self.notes]
        # The classes keep MathJax from reading dollar signs as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _summary(self, marking: str) -> str:
        train = self.counts["train"]
        tokens = f" ({train['tokens']:,} tokens in all). Tokens that carry loss {marking}"
        shown = f"The first {len(self.examples)} of {train['examples']:,} training examples"
        return f"{shown}{tokens if train['tokens'] else ''}."


def preview(data: "Data", model: StrPath | Pretrained, rows: int) -> Preview:
    """The first `rows` training examples. It tokenises all the data, which training then finds cached."""
    require_count("rows", rows)
    if not data.roles:
        raise ConfigError(
            "preview needs to know the columns. Name them in lk.Data, such as text=, prompt= and response=, "
            "messages=, or image= and caption=."
        )
    data = replace(data, collate=None)
    prepared = prepare(Experiment(model, data), data)
    encoder, train = prepared.task.encoder, prepared.train
    assert encoder is not None
    examples = [encoder.show(train[index]) for index in range(min(rows, len(train)))]
    return Preview(examples, prepared.notes, prepared.counts)


def _shortened(example: list[Token]) -> list[Token]:
    hidden, half = len(example) - _SHOWN_TOKENS, _SHOWN_TOKENS // 2
    if hidden <= 0:
        return example
    return [*example[:half], Token(f" … {hidden:,} more tokens … ", False), *example[-half:]]
