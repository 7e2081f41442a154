"""Normalise the many ways to write chat messages and tools into transformers' format.

A message has a `role`, and text as its `content`. It may also have `reasoning_content`, `tool_calls` and a
`weight`. Any other field is kept for the template. The caller adds the row's location to a `DataError`.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from lorakit.errors import DataError
from lorakit.tasks.columns import as_python, as_text, check_size, plain

MAX_MESSAGES = 500
MAX_NESTING = 32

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


class Conversation(NamedTuple):
    """`system` is a system prompt that was given separately from the messages."""

    messages: Messages
    tools: Tools
    system: str = ""


def conversation_of(row: Mapping[str, Any]) -> Conversation:
    """Combine a row's `messages`, or `prompt` and `response`, with any `tools` and `system`."""
    messages = row["messages"] if "messages" in row else _join_sides(row["prompt"], row["response"])
    return Conversation(messages, row.get("tools") or [], row.get("system") or "")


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
    return message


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
            reasoning = as_text(part.get(kind) or part.get("text"))
            message["reasoning_content"] = as_text(message.get("reasoning_content")) + reasoning
        elif kind == "tool_use":
            call = {key: part[key] for key in ("id", "name", "input") if key in part}
            message["tool_calls"] = [*_as_calls(message.get("tool_calls")), call]
        elif _is_text_part(part):
            texts.append(as_text(part["text"]))
        elif kind is not None:
            raise DataError(f"a part has the type {kind!r}, and only text can be trained on. Remove it.")
        else:
            texts.append(as_text(part))
    message["content"] = "".join(texts)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict) or part.get("text") is None:
        return False
    return "text" in str(part["type"]) if part.get("type") else len(_without_none(part)) == 1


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
    before = [make_message("user", prompt)] if isinstance(prompt, str) else prompt
    after = [make_message("assistant", response)] if isinstance(response, str) else response
    # Preference datasets often repeat the prompt in the response.
    if len(after) > len(before) and after[: len(before)] == before:
        after = after[len(before) :]
    # The response is the whole chat, and the prompt is its last question.
    elif len(after) > 1 and after[-2:-1] == before:
        before, after = after[:-1], after[-1:]
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in before] + after


def _parse_sides(prompt: Any, response: Any) -> tuple[Any, Any]:
    """Parse messages that a CSV file holds as JSON. If only one side parses, both are plain text."""
    if isinstance(prompt, str) and isinstance(response, str) and prompt[:1] == response[:1] == "[":
        try:
            return as_messages(prompt) or prompt, as_messages(response) or response
        except DataError:
            pass
    return prompt, response
