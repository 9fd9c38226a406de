"""Finds many phrases in a block of text at once, in any letter case, with NumPy alone.

A phrase of 15 bytes covers a whole aligned 8-byte word wherever it starts. So the block is viewed
as 64-bit integers, each is hashed into a table of the phrases' words, and only the few that hit
are compared in full.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

SHORTEST_PHRASE = 15

_FOLD = bytes(byte | 0x20 for byte in range(256))  # lowers letters, and keeps the rest distinct
#: What may follow `nan` or `inf`, folded: no letter or underscore, but the rest of `infinity`.
_MAY_FOLLOW = np.array([byte not in b"abcdefghjklmnopqrstuvwxyz\x7f" for byte in range(256)])
_HASH_BITS = 18
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SHIFT = np.uint64(64 - _HASH_BITS)


class Sieve:
    """`load` a block, then ask of it. The arrays are reused, which keeps them in the cache."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._by_word: dict[int, list[tuple[int, bytes]]] = {}
        for text in phrases:
            phrase = text.encode().translate(_FOLD)
            if len(phrase) >= SHORTEST_PHRASE:
                for offset in range(8):
                    word = int(np.frombuffer(phrase, np.uint64, 1, offset)[0])
                    self._by_word.setdefault(word, []).append((offset, phrase))
        self._words = np.array(sorted(self._by_word), np.uint64)
        self._table = np.zeros(1 << _HASH_BITS, np.bool_)
        self._table[self._words * _MULTIPLIER >> _SHIFT] = True
        self._reserve(0)

    def _reserve(self, size: int) -> None:
        self._size = 0
        self._text = bytearray(size + 16)
        self._folded = np.frombuffer(self._text, np.uint8)
        self._mask = np.empty(size, np.bool_)
        self._hashes = np.empty(size // 8 + 2, np.uint64)

    def load(self, block: bytearray, size: int) -> int:
        """Take the first `size` bytes of `block`, and return how many newlines they hold."""
        if size + 16 > len(self._text):
            self._reserve(2 * size)
        self._size = size
        raw = np.frombuffer(block, np.uint8, size)
        np.bitwise_or(raw, 0x20, out=self._folded[:size])
        self._folded[size : size + 16] = 0x20
        return int(np.count_nonzero(np.equal(raw, 10, out=self._mask[:size])))

    def phrases(self) -> list[int]:
        """Where a phrase starts."""
        count = self._size // 8
        words, hashes = self._folded[: count * 8].view(np.uint64), self._hashes[:count]
        np.multiply(words, _MULTIPLIER, out=hashes)
        np.right_shift(hashes, _SHIFT, out=hashes)
        hit = self._table.take(hashes.view(np.int64), mode="wrap", out=self._mask[:count])
        indices = hit.nonzero()[0]
        found = words[indices]
        is_exact = self._words.take(self._words.searchsorted(found), mode="clip") == found
        return [
            8 * index - offset
            for index, word in zip(
                indices[is_exact].tolist(), found[is_exact].tolist(), strict=True
            )
            for offset, phrase in self._by_word[word]
            if 8 * index >= offset and self._text.startswith(phrase, 8 * index - offset)
        ]

    def may_hold_non_finite(self) -> bool:
        """Whether `nan` or `inf` may end a word. `INFO` and `nan_count` are ruled out."""
        size, folded = self._size, self._folded
        found, spare = self._mask[:size], self._hashes.view(np.bool_)
        is_n = np.equal(folded[: size + 2], ord("n"), out=spare[: size + 2])
        np.equal(folded[1 : size + 1], ord("a"), out=found)
        found &= is_n[:size]
        found &= is_n[2:]
        if found.any() and self._ends_a_word(3):
            return True
        np.equal(folded[1 : size + 1], ord("f"), out=found)
        found &= is_n[:size]
        found &= np.not_equal(folded[2 : size + 2], ord("o"), out=spare[:size])
        if not found.any():
            return False
        found[1:] &= np.equal(folded[: size - 1], ord("i"), out=spare[1:size])
        return self._ends_a_word(2)

    def _ends_a_word(self, length: int) -> bool:
        """Whether a word may end `length` bytes after any place in the mask."""
        following = self._folded[self._mask[: self._size].nonzero()[0] + length]
        return bool(_MAY_FOLLOW[following].any())
