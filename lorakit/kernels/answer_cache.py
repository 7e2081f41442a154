"""The keys and values of the answers that are being written, and attention over them.

Each answer has a slot in the cache, and a forward adds one token to every slot, in place. Its input is one
packed row: any new prompts without their last tokens, and then each slot's latest token.

    slots     a a a x x      row         b b | x y b
              a a a y        position    0 1 | 4 3 2
              b b b (new)
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakit.compat.transformers_internals import attention_name, set_attention_name
from lorakit.kernels.attention import PackedRows
from lorakit.kernels.picking import Answer
from lorakit.parallel.process import to_device

_ATTENTION = "lorakit_cached"
#: A GPU's attention kernels copy a mask whose width isn't a multiple of this.
_ALIGNMENT = 16


@contextmanager
def answer_cache(model: Any, slots: int, longest: int, device: torch.device) -> Iterator["AnswerCache"]:
    """Inside the block, a model that takes packed rows attends through the cache, given its `arguments`."""
    from transformers import AttentionInterface

    config = model.config.get_text_config()
    name = attention_name(config) or ""
    AttentionInterface.register(_ATTENTION, _attention)
    set_attention_name(config, _ATTENTION)
    try:
        yield AnswerCache(slots, longest, device, AttentionInterface()[name], name.endswith("eager"))
    finally:
        set_attention_name(config, name)


class AnswerCache:
    """It has room for `slots` answers, and grows in a few jumps up to `longest` tokens for each."""

    def __init__(
        self, slots: int, longest: int, device: torch.device, attention: Callable[..., Any], is_eager: bool
    ) -> None:
        self._slots, self._longest, self._device = slots, longest, device
        self._attention, self._is_eager = attention, is_eager
        #: For each call of attention in a forward its keys, then its values: (slots, heads, tokens, size).
        self._states: list[Tensor] = []
        self._answers: Sequence[Answer] = ()
        self._length = self._capacity = 0
        #: The new prompts of this forward, and where in its row the cache's new entries come from.
        self._prompts: PackedRows | None = None
        self._sources: Tensor | None = None

    @property
    def bytes_per_token(self) -> int:
        """The keys and values of one token in one slot. It is known after the first forward."""
        return sum(states[0, :, 0].nbytes for states in self._states)

    def arguments(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """The model's arguments for the next token of these answers, which take the slots in this order."""
        fresh = [slot for slot in self._move_to_slots(answers) if len(answers[slot].prompt) > 1]
        tokens = np.array([(each.tokens or each.prompt)[-1] for each in answers])
        positions = np.array([len(each.prompt) + len(each.tokens) - 1 for each in answers])
        self._make_room(int(positions.max()) + 1)
        slots, places = np.arange(len(answers)), positions
        self._prompts = self._sources = None
        if fresh:
            prompts = [np.array(answers[slot].prompt[:-1]) for slot in fresh]
            packed = self._prompts = PackedRows(prompts, self._device, share=True)
            self._sources = to_device(
                np.concatenate([*packed.places, len(packed.tokens) + slots]), self._device
            )
            slots = np.concatenate([np.repeat(fresh, list(map(len, prompts))), slots])
            places = np.concatenate([*(np.arange(len(prompt)) for prompt in prompts), places])
            tokens, positions = np.r_[packed.tokens, tokens], np.r_[packed.positions, positions]
        self._targets = to_device(np.stack([slots, places]), self._device).unbind()
        self._masks: dict[int | None, Tensor] = {}
        self._stored = 0
        input_ids, position_ids = to_device(np.stack([tokens, positions])[:, None], self._device)
        return {
            "input_ids": input_ids,
            "position_ids": position_ids,
            # transformers uses a 4-D mask as it is, so it builds none of its own.
            "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self._device),
            "logits_to_keep": len(answers),
            "use_cache": False,
            "answer_cache": self,
        }

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
        """From states of shape (1, heads, tokens, size) to an output of shape (1, tokens, heads, size)."""
        rows, dtype = len(self._answers), value.dtype
        keys, values = self._store(key.to(dtype)), self._store(value)
        latest = query[0, :, -rows:].transpose(0, 1).to(dtype)
        mask = self._mask(options.get("sliding_window"), dtype)
        if self._is_eager:  # Only the family's own function applies its softcapping or attention sinks.
            output = self._attention(module, latest[:, :, None], keys, values, mask, **options)[0]
        else:  # The heads that share keys count as several queries of one head, so no key is repeated.
            grouped = latest.unflatten(1, (keys.shape[1], -1))
            output = functional.scaled_dot_product_attention(
                grouped, keys, values, mask, scale=options.get("scaling")
            )
        output = output.reshape(1, rows, query.shape[1], -1)
        if self._prompts is None:
            return output
        states = (each[:, :, :-rows] for each in (query, key, value))
        of_prompts = self._attention(module, *states, None, packed_rows=self._prompts, **options)[0]
        return torch.cat([of_prompts, output], 1)

    def _move_to_slots(self, answers: Sequence[Answer]) -> list[int]:
        """Copy what the cache has of each answer, or of its prompt. Returns the slots that need a prompt."""
        before, self._answers = self._answers, answers
        moves, fresh = [], []
        for slot, answer in enumerate(answers):
            held = before[slot] if slot < len(before) else None
            if held is answer or (held and not answer.tokens and held.prompt == answer.prompt):
                continue
            if answer.tokens:
                moves.append((before.index(answer), slot))
            elif alike := [source for source, other in enumerate(before) if other.prompt == answer.prompt]:
                moves.append((alike[0], slot))
            else:
                fresh.append(slot)
        if moves:
            sources, targets = to_device(np.array(moves).T.copy(), self._device)
            for states in self._states:
                used = states[:, :, : self._length]
                used.index_copy_(0, targets, used.index_select(0, sources))
        return fresh

    def _make_room(self, length: int) -> None:
        self._length = _aligned(length)
        if self._length > self._capacity:
            more = _aligned(min(length + max(length // 2, 128), self._longest)) - self._capacity
            self._capacity += more
            for number, states in enumerate(self._states):
                self._states[number] = functional.pad(states, (0, 0, 0, more))

    def _store(self, new: Tensor) -> Tensor:
        """Write the next keys or values into their slots, and return all that the answers attend to."""
        if self._stored == len(self._states):
            self._states.append(new.new_zeros(self._slots, new.shape[1], self._capacity, new.shape[3]))
        states, by_token = self._states[self._stored], new[0].transpose(0, 1)
        self._stored += 1
        slots, places = self._targets
        states[slots, :, places] = (
            by_token if self._sources is None else by_token.index_select(0, self._sources)
        )
        return states[: len(self._answers), :, : self._length]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            latest = self._targets[1][-len(self._answers) :, None, None, None]
            distance = latest - torch.arange(self._length, device=self._device)
            hidden = (distance < 0) if window is None else (distance < 0) | (distance >= window)
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window].to(dtype)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return options.pop("answer_cache").attend(module, query, key, value, options), None


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT
