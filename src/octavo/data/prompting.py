"""The prompts from which a model writes its own calibration text, as tokens."""

import random
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, cycle, islice, zip_longest
from typing import NamedTuple

import yaml
from transformers import PreTrainedTokenizerBase

from octavo.data import templates
from octavo.data.chats import Chat, Messages, turn
from octavo.data.documents import PROMPTS
from octavo.data.encoding import Encoder
from octavo.errors import OctavoError

# A sample's tokens. A chat template with a long preamble gets more, so that MIN_ROOM are left after it.
LENGTH, MIN_ROOM = 256, 192
MIN_LENGTH = 16
# One sample in this many is plain text even with a chat template, because such models are also given plain text.
PLAIN_EVERY = 4
# Stands for the model's reply, to find what a template puts between one reply and the next.
_REPLY = "octavoreplymark"


class Prompt(NamedTuple):
    request: str
    opening: str


@dataclass(frozen=True)
class Prompter:
    """A sample's prompts depend only on the seed and its number."""

    encoder: Encoder
    seed: int

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.encoder.tokenizer

    @cached_property
    def length(self) -> int:
        if self.encoder.length < MIN_LENGTH:
            raise OctavoError(f"--calib self needs samples of {MIN_LENGTH} tokens or more. Raise --seq-len.")
        preamble = self._encode(self._render([turn("user", "?")])) if self.tokenizer.chat_template else []
        return min(self.encoder.length, max(LENGTH, len(preamble) + MIN_ROOM))

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The kinds take turns, so that even a few samples cover them all."""
        rng = random.Random(self.seed)
        kinds = [rng.sample(prompts, len(prompts)) for prompts in _by_kind()]
        rng.shuffle(kinds)
        return list(filter(None, chain(*zip_longest(*kinds))))

    def start(self, number: int) -> tuple[list[int], bool]:
        """A sample's first tokens, and whether they are a chat."""
        prompt = self.prompts[number % len(self.prompts)]
        if self.tokenizer.chat_template and (number + 1) % PLAIN_EVERY:
            ids = self._encode(self._render([turn("user", prompt.request)]))
            if len(ids) <= self.length * 7 // 8:
                return ids, True
        return self.tokenizer.encode(prompt.opening, verbose=False)[: self.length // 2], False

    def follow_up(self, is_chat: bool, rng: random.Random) -> list[int]:
        """The tokens that end the model's text and prompt another: a chat's next turn, or the next document."""
        prompt = rng.choice(self.prompts)
        if is_chat:
            messages = [turn("user", "?"), turn("assistant", _REPLY), turn("user", prompt.request)]
            if next_turn := self._render(messages).partition(_REPLY)[2]:
                return self._encode(next_turn)
        return self._encode(f"\n\n{prompt.opening}")

    def end_of_turn(self) -> set[int]:
        """The special token that closes a reply, if there is one. Not every model lists it as an EOS token."""
        first = self.follow_up(bool(self.tokenizer.chat_template), random.Random(0))[0]
        token = self.tokenizer.added_tokens_decoder.get(first)
        return {first} if token and token.special else set()

    def placeholder(self, number: int) -> list[int]:
        """Has a sample's length, so that a job can be planned and estimated before the model has written anything."""
        return list(islice(cycle(self.start(number)[0]), self.length))

    def _render(self, messages: Messages) -> str:
        return templates.apply(self.tokenizer, Chat(messages), add_generation_prompt=True)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


@cache
def _by_kind() -> list[list[Prompt]]:
    return [[Prompt(*pair) for pair in pairs] for pairs in yaml.safe_load(PROMPTS.read_bytes()).values()]
