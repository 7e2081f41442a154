"""The pictures of a chat: reading a column of them, and giving each its place in the messages."""

import ast
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lorakit.errors import DataError
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import PICTURE, Conversation, Message
from lorakit.tasks.media import SUFFIXES, MediaFile, as_media, files_in
from lorakit.tasks.text.pictures import why_no_pictures

#: ShareGPT's placeholder. The chat template writes its own line break beside a picture, if it wants one.
_TAG = re.compile(r"<image>\n?|\n<image>$")
LEAVE_OUT = 'To train without pictures, pass image="".'


def as_pictures(value: Any) -> list[MediaFile] | str:
    """A cell with a picture or a list of them. An empty cell gives ""."""
    if isinstance(value, str) and value.strip().startswith("["):  # A list in a CSV file.
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(re.sub(r"'\s+'", "', '", value.strip()))  # NumPy writes no commas.
    is_array_of_pictures = getattr(value, "ndim", 0) in (1, 4)
    cells = list(value) if isinstance(value, list | tuple) or is_array_of_pictures else [value]
    return [each for each in map(as_media, cells) if isinstance(each, MediaFile)] or ""


def as_pictures_if_any(value: Any) -> Any:
    """A column that nobody named may hold anything, such as a container's image. That stays as it is."""
    is_other_text = isinstance(value, str) and not value.lower().rstrip("'\"] ").endswith(SUFFIXES["image"])
    try:
        return value if is_other_text else as_pictures(value)
    except DataError:
        return value


def refuse_pictures(row: Mapping[str, Any], text: ModelText) -> tuple[str, ...]:
    """For a model that can't see: refuse a row that has a picture, and remark on anything else there."""
    if any(map(os.path.isfile, files_in(row))):
        raise cannot_see(text)
    return (
        ("the column 'image' isn't used",) if isinstance(row.get("image"), list) or row.get("image") else ()
    )


def cannot_see(text: ModelText) -> DataError:
    return DataError(
        f"{text.model.name} can't be trained on pictures, since {why_no_pictures(text)}. "
        f"Pick a model such as SmolVLM, Qwen-VL or Gemma 3. {LEAVE_OUT}"
    )


def without_pictures(conversation: Conversation) -> Conversation:
    messages = [
        _without_images(each) | {"content": each["content"].replace(PICTURE, "")}
        if "images" in each
        else each
        for each in conversation.messages
    ]
    return conversation._replace(messages=messages)


def with_pictures(conversation: Conversation, column: Any) -> Conversation:
    """Mark each picture's place with `PICTURE`, and list the files in that order.

    The column's pictures fill the placeholders that have none. If there is no placeholder at all, they go
    before the first question.
    """
    messages, slots = [], list[Any]()
    try:
        spare: list[Any] = list(as_pictures(column))
        if spare and isinstance(column, str):
            raise DataError(
                f"{column!r:.60} doesn't look like a picture. If it is, name its column with image=."
            )
        for message, own in map(_with_slots, conversation.messages):
            if own and message["role"] == "assistant":
                raise DataError("an answer has a picture, and the model writes only text. Move it.")
            messages.append(message)
            slots += map(as_media, own)
    except DataError as error:
        raise DataError(f"{error} {LEAVE_OUT}") from None
    first = next((at for at, each in enumerate(messages) if each["role"] == "user"), None)
    if spare and not slots and first is not None:
        messages[first] = messages[first] | {"content": PICTURE * len(spare) + messages[first]["content"]}
        slots = [""] * len(spare)
    if (empty := slots.count("")) != len(spare):
        raise DataError(
            f"it has {len(spare)} picture{'s' * (len(spare) != 1)} for {empty} "
            f"placeholder{'s' * (empty != 1)} in its messages. Give each <image> or image part one picture"
            + ("." if spare else ', and name their column with image=. With image="", <image> is plain text.')
        )
    return conversation._replace(messages=messages, pictures=tuple(slot or spare.pop(0) for slot in slots))


def last_question_as_text(conversation: Conversation) -> str:
    """For a reader, with the name of each picture in its place."""
    text = conversation.messages[-1]["content"] if conversation.messages else ""
    names = iter(conversation.pictures[len(conversation.pictures) - text.count(PICTURE) :])
    return re.sub(PICTURE, lambda _: f"[{next(names).name}] ", text)


def _with_slots(message: Message) -> tuple[Message, list[Any]]:
    """The message with a mark for each picture, and for each mark the message's own picture or ""."""
    content, own = message["content"], list(message.get("images", ()))
    if PICTURE not in content and message["role"] != "assistant":
        content = _TAG.sub(PICTURE, content)
    if not own and PICTURE not in content:
        return message, []
    marks = content.count(PICTURE)
    marked = _without_images(message) | {"content": PICTURE * (len(own) - marks) + content}
    return marked, own + [""] * (marks - len(own))


def _without_images(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "images"}
