"""A model's chat template as a function from messages to text, the same on every day."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from lorakit.errors import ConfigError, DataError
from lorakit.tasks.messages import Messages, Tools
from lorakit.tasks.tokenizer import ModelText

#: For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ start }}{% for message in messages %}{{ '' if loop.first else '\n' }}{{ message.role }}:\n"
    "{{ message.content }}{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '\nassistant:\n' if add_generation_prompt }}"
)
#: The day that a template is told it is. Llama 3's own falls back on this one.
TODAY = datetime(2024, 7, 26)
#: Tags around reasoning that a template doesn't recognise, and so doesn't cut out. `write` restores them.
KEPT_OPEN, KEPT_CLOSE = "<think\ue000>", "</think\ue000>"

_EMPTY_REASONING = re.compile(rf"(<think>\s*)?</think>\s*(?={KEPT_OPEN})|<think>\s*(?={KEPT_OPEN})")


class ChatTemplate:
    """A tokenizer's template, or the plain one, with the user's `template_options`."""

    def __init__(self, text: ModelText, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer = text.tokenizer
        if not tokenizer.is_fast:
            raise ConfigError("chat needs a fast tokenizer. Name one with lk.Pretrained(..., tokenizer=).")
        self.options = dict(options)
        if tokenizer.chat_template:  # a tokenizer may have one template for chats with tools
            sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
        else:
            sources = [PLAIN_TEMPLATE] * 2
            self.options["start"] = tokenizer.decode(text.start_ids)
        self.writes_date = any("strftime_now" in source for source in sources)
        self.sources = list(map(_with_fixed_date, sources))
        #: Some templates for images take even text only as a list of parts.
        self.takes_parts = False

    def write(self, messages: Messages, tools: Tools | None = None, *, prompt: bool = False) -> str:
        """The conversation's text; with `prompt`, up to where the assistant's next turn starts."""
        if self.takes_parts:
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,  # for an empty list, Llama's template still announces tools
                chat_template=self.sources[1 if tools else 0],
                tokenize=False,
                add_generation_prompt=prompt,
                **self.options,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise DataError(
                f"the model's chat template refuses these messages: {str(error).rstrip('.')}. "
                "Change them, or name another with lk.Pretrained(..., chat_template=)."
            ) from error
        if KEPT_CLOSE in text:
            text = _EMPTY_REASONING.sub("", text).replace(KEPT_OPEN, "<think>")
            text = text.replace(KEPT_CLOSE, "</think>")
        return text

    def attempt(self, messages: Messages, tools: Tools | None = None, *, prompt: bool = False) -> str:
        """What `write` gives, or nothing if the template refuses."""
        try:
            return self.write(messages, tools, prompt=prompt)
        except DataError:
            return ""

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads from outside."""
        import jinja2.meta

        # Without transformers' own tag, which reads nothing.
        sources = (re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source) for source in self.sources)
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            trees = [environment.parse(source) for source in set(sources)]
            return set().union(*map(jinja2.meta.find_undeclared_variables, trees))
        except jinja2.TemplateError as error:
            raise ConfigError(
                f"the chat template is broken: {error} Name another with lk.Pretrained(..., chat_template=)."
            ) from error


def _with_fixed_date(source: str) -> str:
    """The template, with a `strftime_now` of its own. transformers lets no function be passed in."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {TODAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
