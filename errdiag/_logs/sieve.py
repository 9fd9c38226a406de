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
_HASH_BITS = 20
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
        self._table = np.zeros(1 << _HASH_BITS, np.bool_)
        self._table[np.array(list(self._by_word), np.uint64) * _MULTIPLIER >> _SHIFT] = True
        self._reserve(0)

    def _reserve(self, size: int) -> None:
        self._size = 0
        self._text = bytearray(size + 16)
        self._folded = np.frombuffer(self._text, np.uint8)
        self._mask, self._other = np.empty(size, np.bool_), np.empty(size, np.bool_)
        self._hashes = np.empty(size // 8, np.uint64)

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
        return [
            8 * index - offset
            for index, word in zip(indices.tolist(), words[indices].tolist(), strict=True)
            for offset, phrase in self._by_word.get(word, ())
            if 8 * index >= offset and self._text.startswith(phrase, 8 * index - offset)
        ]

    def has_non_finite(self) -> bool:
        """Whether `nan` or `inf` occurs, other than as in `INFO` or `nan_count`."""
        size, folded = self._size, self._folded
        found, other = self._mask[:size], self._other[:size]
        for first, second, third in (b"nan", b"inf"):
            np.equal(folded[:size], first, out=found)
            found &= np.equal(folded[1 : size + 1], second, out=other)
            found &= np.equal(folded[2 : size + 2], third, out=other)
            if found.any():
                found &= np.not_equal(folded[3 : size + 3], ord("o"), out=other)
                found &= np.not_equal(folded[3 : size + 3], ord("_") | 0x20, out=other)
                if found.any():
                    return True
        return False
