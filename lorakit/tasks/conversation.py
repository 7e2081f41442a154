"""A row as one conversation, whichever of its columns hold the parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lorakit.errors import DataError
from lorakit.tasks.messages import Message, Messages, Tools, as_messages


class Conversation(NamedTuple):
    """`system` is a system prompt that came apart from the messages."""

    messages: Messages
    tools: Tools
    system: str = ""


def conversation_of(row: Mapping[str, Any]) -> Conversation:
    """From a row's `messages`, or its `prompt` and `response`, and any `tools` and `system`."""
    messages = row["messages"] if "messages" in row else _joined(row["prompt"], row["response"])
    return Conversation(messages, row.get("tools") or [], row.get("system") or "")


def says(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def is_answer(message: Message) -> bool:
    """Whether it is the assistant's, and has anything in it."""
    return message["role"] == "assistant" and bool(
        message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
    )


def holds_messages(row: Mapping[str, Any]) -> bool:
    """Whether a row's prompt or response is a list of messages."""
    return not all(isinstance(side, str) for side in _sides(row["prompt"], row["response"]))


def _joined(prompt: str | Messages, response: str | Messages) -> Messages:
    prompt, response = _sides(prompt, response)
    before = [says("user", prompt)] if isinstance(prompt, str) else prompt
    after = [says("assistant", response)] if isinstance(response, str) else response
    if len(after) > len(before) and after[: len(before)] == before:  # preference sets often repeat it
        after = after[len(before) :]
    elif len(after) > 1 and after[-2:-1] == before:  # or have the whole chat, and its last question apart
        before, after = after[:-1], after[-1:]
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in before] + after


def _sides(prompt: Any, response: Any) -> tuple[Any, Any]:
    """A CSV file holds lists as JSON. If only one side reads so, it may be text about a conversation."""
    if isinstance(prompt, str) and isinstance(response, str) and prompt[:1] == response[:1] == "[":
        try:
            return as_messages(prompt) or prompt, as_messages(response) or response
        except DataError:
            pass
    return prompt, response
