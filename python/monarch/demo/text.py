"""This module reads a text, and divides it into a part to train on and a part to hold out."""

import math
import unicodedata
from collections import Counter
from pathlib import Path

CHARACTERS_MIN = 5_000
CHARACTERS_MAX = 20_000_000
ALPHABET_MAX = 4_096  # rarer characters all count as UNKNOWN
UNKNOWN = "\N{REPLACEMENT CHARACTER}"

_BLOCK = 256  # characters that are held out together
_HELD_OUT_BLOCKS = 64  # about as many as an evaluation has time for


class BadText(Exception):
    """The demo cannot train on this file. The message says why."""


def python_documentation() -> str:
    """Returns the language reference that ships with Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise BadText("this Python has no pydoc_data: name a text file to train on") from None
    # Topics repeat each other, which would put held-out text into the training set.
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path) -> str:
    """Reads a file without its byte order mark, with plain newlines and composed accents."""
    name = repr(str(path))
    not_text = f"{name} is not UTF-8 text: it is binary, or must be saved again as UTF-8"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(CHARACTERS_MAX + 1)
    except OSError as error:
        raise BadText(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadText(not_text) from None
    if "\0" in text:
        raise BadText(not_text)
    if not text.strip():
        raise BadText(f"{name} is empty: the demo needs at least {CHARACTERS_MIN:,} characters")
    if len(text) < CHARACTERS_MIN:
        raise BadText(
            f"{name} is too short: the demo needs at least {CHARACTERS_MIN:,} characters, "
            f"and it has {len(text):,}"
        )
    if len(text) > CHARACTERS_MAX:
        raise BadText(f"{name} is too large: cut it to at most {CHARACTERS_MAX:,} characters")
    return unicodedata.normalize("NFC", text)


class Corpus:
    """A corpus is a text in two parts. The held-out one, a tenth at most, is from all over it."""

    def __init__(self, text: str) -> None:
        common = {character for character, _ in Counter(text).most_common(ALPHABET_MAX - 1)}
        self.alphabet = UNKNOWN + "".join(sorted(common - {UNKNOWN}))
        blocks = [text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK)]
        stride = max(10, len(blocks) // _HELD_OUT_BLOCKS)
        held_out = slice(stride // 2, None, stride)
        self.held_out = "".join(blocks[held_out])
        del blocks[held_out]
        self.training = "".join(blocks)

    def encode(self, text: str) -> list[int]:
        tokens = {character: token for token, character in enumerate(self.alphabet)}
        return [tokens.get(character, 0) for character in text]

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)

    def frequency_loss(self) -> float:
        """Returns the held-out loss of a model that knows only how common each character is."""
        counts = Counter(self.encode(self.training))
        total = len(self.training) + len(self.alphabet)  # every character gets one extra count
        losses = [math.log(total / (counts[token] + 1)) for token in self.encode(self.held_out)]
        return sum(losses) / len(losses)
