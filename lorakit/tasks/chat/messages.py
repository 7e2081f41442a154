"""Normalise the many ways to write chat messages and tools into transformers' format.

A message has a `role`, and text as its `content`. It may also have `reasoning_content`, `tool_calls` and a
`weight`. A picture among its parts becomes a `PICTURE` in the text, and an entry of its `images`. Any other
field is kept for the template. The caller adds the row's location to a `DataError`.
"""

import json
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lorakit.errors import DataError
from lorakit.tasks.columns import as_python, as_text, check_size, plain
from lorakit.tasks.media import MediaFile, as_media_if_any

MAX_MESSAGES = 500
MAX_NESTING = 32
#: Marks a picture's place in a message's text. Unicode reserves this code point for a program's own use.
PICTURE = "\ufdd0"

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {
    **{role: role for role in _KNOWN_ROLES},
    **dict.fromkeys(("gpt", "bot", "model", "functioncall", "toolcall"), "assistant"),
    **dict.fromkeys(("observation", "function", "functionresponse", "toolresponse", "ipython"), "tool"),
    "human": "user",
}
_KEYS = {
    **dict.fromkeys(("role", "from"), "role"),
    **dict.fromkeys(("content", "value"), "content"),
    **dict.fromkeys(("toolcalls", "functioncall"), "tool_calls"),
    **dict.fromkeys(("reasoningcontent", "reasoning", "thinking"), "reasoning_content"),
    "weight": "weight",
}
#: Fields with which a message turns its loss off.
_LOSS_FLAGS = ("loss", "train", "training")
#: The roles of the columns that may stand beside a prompt, each with the names that are used by default.
CONTEXT_COLUMNS = {"tools": ("tools", "functions"), "system": ("system",), "history": ("history",)}


class Conversation(NamedTuple):
    messages: Messages
    tools: Tools
    #: A system prompt that was given separately from the messages.
    system: str = ""
    #: The start of the answer that the prompt gives. It carries no loss.
    prefill: str = ""
    #: A file for each `PICTURE` in the messages.
    pictures: tuple[MediaFile, ...] = ()

    def before(self, turn: int) -> "Conversation":
        count = sum(message["content"].count(PICTURE) for message in self.messages[:turn])
        return self._replace(messages=self.messages[:turn], pictures=self.pictures[:count])


def default_columns(roles: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """By role, the columns that are used without being named. `functions` is OpenAI's older name."""
    is_prompted, taken = bool(roles.keys() & {"prompt", "chosen"}), named_columns(roles)
    return {
        role: tuple(name for name in names if name not in taken)
        for role, names in CONTEXT_COLUMNS.items()
        if role not in roles and (is_prompted or ("messages" in roles and role != "history"))
    }


def picture_columns(roles: Mapping[str, str]) -> tuple[str, ...]:
    """The columns that may hold a chat's pictures: the one that is named, or else the usual ones."""
    if not roles.keys() & {"prompt", "chosen", "messages"}:
        return ()
    if "image" in roles:
        return (roles["image"],) if roles["image"] else ()
    return tuple(name for name in ("image", "images") if name not in named_columns(roles))


def named_columns(roles: Mapping[str, str]) -> set[str]:
    """The plain names of the columns that these roles read, by themselves or in a template."""
    return {plain(name) for spec in roles.values() for name in re.findall("{([^{}]+)}", spec) or [spec]}


def is_one_chat(items: Sequence[Any], roles: Mapping[str, str]) -> bool:
    """Whether these are the messages of one prompt, and not rows with a column such as `from`."""
    if not all(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in items):
        return False
    shared = set.intersection(*(set(map(plain, item)) for item in items))
    asked = named_columns({role: roles[role] for role in roles.keys() & {"prompt", "messages", "text"}})
    if not (asked and asked <= shared):
        return True
    # They have a prompt's columns. Only if those are a message's own can they still be messages.
    has_roles = all(plain(str(item.get("role", item.get("from")))) in _ROLES for item in items)
    return has_roles and named_columns(roles) & shared <= {"content", "value"}


def conversation_of(row: Mapping[str, Any]) -> Conversation:
    """Combine a row's `messages`, or `prompt` and `response`, with any `tools`, `system` and `history`."""
    messages = row["messages"] if "messages" in row else _join_sides(row["prompt"], row["response"])
    return Conversation(
        with_history(messages, row.get("history")), row.get("tools") or [], row.get("system") or ""
    )


def with_history(messages: Messages, history: Messages | None) -> Messages:
    """Earlier turns go after the system prompt, and carry no loss."""
    at = int(bool(messages) and messages[0]["role"] in ("system", "developer"))
    return [*messages[:at], *_without_loss(history or []), *messages[at:]]


def with_loss_flags(conversation: Conversation) -> Conversation:
    """Turn each `"loss": false` into a weight of 0."""
    messages = []
    for message in conversation.messages:
        for flag in _LOSS_FLAGS:
            if message.get(flag) in (False, True, "false", "true"):
                weight = {"weight": 0} if message[flag] in (False, "false") else {}
                message = {key: value for key, value in message.items() if key != flag} | weight
        messages.append(message)
    return conversation._replace(messages=messages)


def with_prefill(row: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """If the prompt ends with the start of the answer, move that into the response, and return it too."""
    prompt, response = _parse_sides(row.get("prompt"), row.get("response"))
    asked, prefill = split_prefill(prompt) if isinstance(prompt, list) else ([], "")
    if not prefill:
        return row, ""
    after = _as_turns(response, "assistant")
    if after[: len(asked)] == asked and len(after) > len(asked):  # The response repeats the prompt.
        first, *others = after[len(asked) :]
        is_apart = first == prompt[-1] and others
        after = (
            others if is_apart else [{**first, "content": first["content"].removeprefix(prefill)}, *others]
        )
    if after[0]["role"] != "assistant":
        return row, ""
    answer = {**after[0], "content": prefill + after[0]["content"]}
    return {**row, "prompt": asked, "response": [answer, *after[1:]]}, prefill


def split_prefill(prompt: Messages) -> tuple[Messages, str]:
    """A prompt without the assistant's text that it ends with, and that text."""
    is_prefilled = len(prompt) > 1 and prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]
    return (prompt[:-1], prompt[-1]["content"]) if is_prefilled else (prompt, "")


def split_pair(row: Mapping[str, Any]) -> dict[str, Any]:
    """A preference pair with its prompt in `prompt`, and in neither answer."""
    prompt, sides = row.get("prompt"), _parse_sides(row["chosen"], row["rejected"])
    are_texts = all(isinstance(side, str) for side in sides)
    if prompt is None:
        limit = min(map(len, sides)) - 1
        length = next((at for at in range(limit) if sides[0][at] != sides[1][at]), limit)
        if are_texts:  # Cut between two words: after a line break, or before a space.
            words = re.match(r"(?s).*(?:\n|\S(?= ))", sides[0][:length])
            length = words.end() if words else length
        if not length:
            raise DataError("the two answers don't start with the same prompt. Name its column with prompt=.")
        chosen, rejected = sides
        return {**row, "prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}
    if are_texts and isinstance(prompt, str):
        rests = [side.removeprefix(prompt) for side in sides]
        # "A" doesn't start "Apple" in this sense.
        are_apart = all(rest.strip() and not (prompt[-1] + rest[0]).encode().isalnum() for rest in rests)
        if are_apart and all(side.startswith(prompt) for side in sides):
            return {**row, "chosen": rests[0].lstrip(), "rejected": rests[1].lstrip()}
    return dict(row)


def as_history(value: Any) -> Messages:
    """Earlier turns, as messages or as Alpaca's pairs of a question and its answer."""
    turns = [as_python(turn) for turn in _as_list(_parse_json(value, "a JSON list of earlier turns"))]
    if all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        turns = [
            make_message(*each) for pair in turns for each in zip(("user", "assistant"), pair, strict=True)
        ]
    return as_messages(turns)


def as_messages(value: Any) -> Messages:
    """A cell as a list of messages. In a CSV file the list is JSON text."""
    value = _parse_json(value, "a JSON list of messages. For plain text use text=")
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise DataError(f"it holds a {type(value).__name__}. Give a list of messages.")
    if len(value) > MAX_MESSAGES:
        raise DataError(f"it holds {len(value):,} messages, and the limit is {MAX_MESSAGES}. Split it.")
    messages = [_as_message(message, number) for number, message in enumerate(value, 1)]
    check_size(sum(len(str(field)) for each in messages for key, field in each.items() if key != "role"))
    return messages


def as_text_or_messages(value: Any) -> str | Messages:
    """A prompt or a response: text, a list of messages, or one message."""
    value = value if isinstance(value, str) else as_python(value)
    if isinstance(value, Mapping) and "role" in (_KEYS.get(plain(key)) for key in value):
        value = [value]
    return as_messages(value) if isinstance(value, list | tuple) else as_text(value)


def as_tools(value: Any) -> Tools:
    """A cell as a list of tools, each in the form `{"type": "function", "function": schema}`."""
    value = _parse_json(value, "a JSON list of tools")
    tools = [_as_tool(tool, number) for number, tool in enumerate(_as_list(value), 1)]
    check_size(len(str(tools)))
    return tools


def make_message(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def is_answer(message: Message) -> bool:
    """Whether this is an assistant's message that isn't empty."""
    return message["role"] == "assistant" and bool(
        message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
    )


def holds_messages(row: Mapping[str, Any]) -> bool:
    """Whether a row's prompt or response is a list of messages."""
    return not all(isinstance(side, str) for side in _parse_sides(row["prompt"], row["response"]))


def _as_message(given: Any, number: int) -> Message:
    if type(given) is dict and len(given) == 2:  # A fast path for the usual message.
        role, content = given.get("role"), given.get("content")
        if type(content) is str and role in _KNOWN_ROLES:
            return {"role": role, "content": as_text(content)}
    # OpenAI's client returns pydantic models.
    given = given.model_dump() if hasattr(given, "model_dump") else given
    fields = dict(given) if isinstance(given, Mapping) else {}
    fields, images = _without_pictures(fields)
    message: Message = {}
    for key, value in fields.items():
        name = _KEYS.get(plain(key), str(key))
        # A number as content keeps its spelling, so that 1.50 doesn't become 1.5.
        value = value if isinstance(value, float) and name == "content" else _as_json(value)
        # Arrow gives every message the keys of all the others, filled with None.
        if value not in (None, "", [], {}) and message.setdefault(name, value) != value:
            message[str(key)] = value
    if "role" not in message or {_KEYS.get(plain(key)) for key in fields} <= {"role", "weight", None}:
        raise DataError(f"message {number} needs the keys 'role' and 'content', or 'from' and 'value'.")
    given_role = plain(str(message["role"]))
    if given_role not in _ROLES:
        raise DataError(
            f"message {number} has the role {given_role!r}. Use one of {', '.join(_KNOWN_ROLES)}."
        )
    message["role"] = _ROLES[given_role]
    try:
        # In ShareGPT's format, a call is a turn with its own role.
        if given_role.endswith("call") and "tool_calls" not in message:
            message["tool_calls"] = _pop_calls(message)
        _normalise_content(message)
        if calls := _as_calls(message.pop("tool_calls", None)):
            message["tool_calls"] = calls
        if "reasoning_content" in message:
            message["reasoning_content"] = as_text(message["reasoning_content"])
        if "weight" in message:
            message["weight"] = _as_weight(message["weight"])
    except DataError as error:
        raise DataError(f"in message {number}, {error}") from None
    return message | {"images": images} if images else message


def _without_pictures(fields: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """A message with a `PICTURE` for each part that is one, and those pictures. A placeholder's is ""."""
    beside = [as_media_if_any(each) for each in _as_list(as_python(fields.get("images")))]
    fields, inside = {key: value for key, value in fields.items() if key != "images"}, []
    key = next((key for key in fields if _KEYS.get(plain(key)) == "content"), "")
    parts = as_python(fields.get(key))
    if isinstance(parts, list | tuple) and any(map(_is_picture_part, parts)):
        inside = [_picture_in(part) for part in parts if _is_picture_part(part)]
        # A tool's result may be JSON that only looks like a list of parts.
        if fields.get("role") == "tool" and not all(
            isinstance(each, MediaFile) or not each for each in inside
        ):
            return fields, beside
        fields[key] = [{"text": PICTURE} if _is_picture_part(part) else part for part in parts]
        inside = [each or (beside.pop(0) if beside else "") for each in inside]
    return fields, beside + inside


def _is_picture_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url", "input_image")


def _picture_in(part: Mapping[str, Any]) -> Any:
    """From transformers' form of a part, OpenAI's or Anthropic's."""
    given = (part.get(key) for key in ("image", "path", "url", "image_url", "source"))
    value = next((each for each in given if each is not None), None)
    if isinstance(value, Mapping) and (value.get("url") or value.get("data")):
        value = value.get("url") or f"data:;base64,{value['data']}"
    if isinstance(value, str) and value.startswith("data:"):
        with suppress(ValueError):
            value = b64decode(value.partition(";base64,")[2])
    return as_media_if_any(value)


def _pop_calls(message: Message) -> Any:
    """Remove and return the content of a call turn, and move any <think> block to `reasoning_content`."""
    content = message.pop("content", None)
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
        message["reasoning_content"] = reasoning.strip()
    return content


def _normalise_content(message: Message) -> None:
    """Join the content's text parts, and move its reasoning and tool calls to their own fields."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    if message["role"] == "tool" and isinstance(content, dict | list) and not all(map(_is_text_part, parts)):
        parts = [json.dumps(content, ensure_ascii=False)]
    texts = []
    part: Any
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "reasoning"):
            reasoning = as_text(part.get(kind) or _text_in(part))
            message["reasoning_content"] = as_text(message.get("reasoning_content")) + reasoning
        elif kind == "tool_use":
            call = {key: part[key] for key in ("id", "name", "input") if key in part}
            message["tool_calls"] = [*_as_calls(message.get("tool_calls")), call]
        elif _is_text_part(part):
            texts.append(as_text(_text_in(part)))
        elif kind == "text":
            raise DataError("a text part has no text. Fill it in, or remove it.")
        elif kind is not None:
            raise DataError(f"a part has the type {kind!r}, and chats take text and pictures. Remove it.")
        else:
            texts.append(as_text(part))
    message["content"] = "".join(texts)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict) or _text_in(part) is None:
        return False
    return "text" in str(part["type"]) if part.get("type") else _without_none(part).keys() == {"text"}


def _text_in(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)


def _as_calls(value: Any) -> list[dict[str, Any]]:
    value = _as_json(_parse_json(value, 'a tool call such as {"name": "f", "arguments": {}}'))
    calls = []
    for given in _as_list(value):
        call, function = _unwrap_function(given)
        if not function.get("name"):
            raise DataError('a tool call has no name. Write it as {"name": "f", "arguments": {}}.')
        key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "")
        function["arguments"] = _as_arguments(function.pop(key, None))
        if "id" in function:
            call["id"] = function.pop("id")
        calls.append({**call, "function": {**function, "name": as_text(function["name"])}})
    return calls


def _as_arguments(value: Any) -> Any:
    """Parse a call's arguments if they are JSON in a string, as OpenAI writes them."""
    try:
        parsed = _parse_json(value, "JSON")
    except DataError:
        return value
    if parsed is None:
        return {}
    return _as_json(parsed) if isinstance(parsed, dict) else value


def _as_tool(given: Any, number: int) -> dict[str, Any]:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # transformers raises several unrelated exception types here.
            raise DataError(f"tool {number} can't be described: {error}") from error
    tool, function = _unwrap_function(_as_json(_parse_json(given, "a tool's JSON schema")))
    if not function.get("name"):
        raise DataError(f"tool {number} has no name. Give its name, description and parameters.")
    for key in ("input_schema", "parameters"):
        if key in function:
            function["parameters"] = _as_json(_parse_json(function.pop(key), "a JSON schema of parameters"))
    return {**tool, "function": function}


def _unwrap_function(given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a tool or a call into its wrapper and its function. Many datasets leave out the wrapper."""
    outer = _without_none(given) if isinstance(given, dict) else {}
    if isinstance(outer.get("function"), dict):
        function = _without_none(outer.pop("function"))
        return {"type": "function", **outer}, function
    outer.pop("type", None)
    return {"type": "function"}, outer


def _as_weight(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise DataError(f"the weight is {value!r:.40}. Give 0 for no loss, or 1.") from None


def _parse_json(value: Any, expected: str) -> Any:
    value = as_python(value)
    if not isinstance(value, str):
        return value
    text = as_text(value).strip()
    try:
        return json.loads(text or "null", strict=False)
    except (ValueError, RecursionError):
        raise DataError(f"it holds text, not {expected}.") from None


def _as_json(value: Any, depth: int = 0) -> Any:
    """A copy that has only JSON types. Its strings are checked like any cell's text."""
    if depth > MAX_NESTING:
        raise DataError(f"it is nested over the limit of {MAX_NESTING} levels. Flatten it.")
    value = as_python(value)
    if isinstance(value, Mapping):
        return {as_text(key): _as_json(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(inner, depth + 1) for inner in value]
    if isinstance(value, float):
        return float(value)
    return value if isinstance(value, int | None) else as_text(value)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _join_sides(prompt: str | Messages, response: str | Messages) -> Messages:
    """One list of messages, in which only the response's answers are trained on."""
    prompt, response = _parse_sides(prompt, response)
    before, after = _as_turns(prompt, "user"), _as_turns(response, "assistant")
    # Preference datasets often repeat the prompt in the response.
    if len(after) > len(before) and after[: len(before)] == before:
        after = after[len(before) :]
    # The response is the whole chat, and the prompt is its last question.
    elif len(after) > 1 and after[-2:-1] == before:
        before, after = after[:-1], after[-1:]
    return _without_loss(before) + after


def _as_turns(side: str | Messages, role: str) -> Messages:
    return [make_message(role, side)] if isinstance(side, str) else side


def _without_loss(messages: Messages) -> Messages:
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]


def _parse_sides(prompt: Any, response: Any) -> tuple[Any, Any]:
    """Parse messages that a CSV file holds as JSON. If only one side parses, both are plain text."""
    if isinstance(prompt, str) and isinstance(response, str) and prompt[:1] == response[:1] == "[":
        try:
            return as_messages(prompt) or prompt, as_messages(response) or response
        except DataError:
            pass
    return prompt, response
