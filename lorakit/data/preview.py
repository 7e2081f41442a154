"""Examples as the model sees them, as text and as HTML."""

from dataclasses import dataclass, replace
from html import escape
from itertools import groupby
from typing import Any, NamedTuple

from lorakit.checks import require_count
from lorakit.data.prepare import prepare
from lorakit.data.settings import DataSettings
from lorakit.engine.objective import IGNORE
from lorakit.errors import ConfigError
from lorakit.files import StrPath
from lorakit.models.pretrained import Pretrained
from lorakit.tasks.text.base import TextTask

_SHOWN_TOKENS = 400
# Tints and the page's own text colour, so that both light and dark themes read well.
_STYLES = {
    False: "background:rgba(128,128,128,.14)",
    True: "background:rgba(0,158,115,.3);border-bottom:2px solid #009e73",
}


class Token(NamedTuple):
    """A token's text, and whether the model is trained to produce it."""

    text: str
    loss: bool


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
        return (
            f"The first {len(self.examples)} of {train['examples']:,} training examples "
            f"({train['tokens']:,} tokens in all). Tokens that carry loss {marking}."
        )


def preview(data: DataSettings, model: StrPath | Pretrained, rows: int) -> Preview:
    """The first `rows` training examples. It tokenises all the data, which training then finds cached."""
    require_count("rows", rows)
    if not data.roles:
        raise ConfigError(
            "preview shows tokens, so it needs columns: text=, prompt= and response=, or messages=."
        )
    model = model if isinstance(model, Pretrained) else Pretrained(model)
    prepared = prepare(replace(data, collate=None), model=model)
    assert isinstance(prepared.task, TextTask)
    examples = [_all_tokens(prepared.task, prepared.train[i]) for i in range(min(rows, len(prepared.train)))]
    return Preview(examples, prepared.notes, prepared.counts)


def _all_tokens(task: TextTask, example: dict[str, Any]) -> list[Token]:
    first, *others = (_tokens(task, sequence) for sequence in task.sequences(example))
    return first + [token for other in others for token in (Token("\n… is preferred to …\n", False), *other)]


def _tokens(task: TextTask, example: dict[str, Any]) -> list[Token]:
    tokenizer, labels = task.text.tokenizer, example["labels"].tolist()
    inputs = _pieces(tokenizer, example["input_ids"].tolist())
    target = task.target(labels)
    if target is None:  # nothing comes before the first token to predict it from
        return [Token(text, at > 0 and labels[at] != IGNORE) for at, text in enumerate(inputs)]
    answer = [target] if isinstance(target, str) else _pieces(tokenizer, target)
    return [Token(text, False) for text in [*inputs, " → "]] + [Token(text, True) for text in answer]


def _pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. Alone, one may lose its space or be part of a character."""
    pieces, previous, pending = [], 0, 0
    for end in range(1, len(ids) + 1):
        before, after = (
            tokenizer.decode(ids[previous:stop], clean_up_tokenization_spaces=False)
            for stop in (pending, end)
        )
        if after.endswith("\ufffd") and end - pending < 4 and end < len(ids):
            pieces.append("")
        else:
            pieces.append(after[len(before) :])
            previous, pending = pending, end
    return pieces


def _shortened(example: list[Token]) -> list[Token]:
    hidden, half = len(example) - _SHOWN_TOKENS, _SHOWN_TOKENS // 2
    if hidden <= 0:
        return example
    return [*example[:half], Token(f" … {hidden:,} more tokens … ", False), *example[-half:]]
