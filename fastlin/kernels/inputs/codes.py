"""Factorisation of a column of labels: an integer code for each distinct value."""

from typing import Annotated, Any

import numpy as np
from numba import types

from fastlin.kernels.fixed_effects.effects import PREFETCH_ROWS, OutCodes1
from fastlin.kernels.runtime.jit import Ints, Ints1, Ints2, OutInts1, helper, kernel
from fastlin.kernels.runtime.simd import prefetch

_INITIAL_SLOTS = 1 << 16  # Small enough to stay in the level-2 cache.
_GROWTH_FACTOR = 8  # A full hash table is rebuilt from scratch, so it grows in large steps.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio, for Fibonacci hashing.
_HASH_SHIFT = np.uint64(32)
_MAX_INSERTED_KEYS = 1 << 16  # In one call, for which space is reserved as if all were new.
_Bytes1 = Annotated[np.ndarray, types.Array(types.uint8, 1, "C", readonly=True)]


def factorise_range(values: np.ndarray, minimum: np.integer, span: int) -> tuple[Ints, Ints]:
    """Encode integers in `minimum + [0, span]` by rank. Also return the distinct offsets."""
    codes = np.subtract(values, minimum, dtype=np.int64, casting="unsafe")
    is_present = np.zeros(span + 1, np.int64)
    _mark_present(codes, is_present)
    offsets = np.flatnonzero(is_present)
    return codes if len(offsets) > span else (np.cumsum(is_present) - 1).take(codes), offsets


@kernel
def _mark_present(offsets: Ints1, is_present: OutInts1) -> None:
    n_absent = len(is_present)
    for offset in offsets:
        n_absent -= 1 - is_present[offset]
        is_present[offset] = 1
        if not n_absent:
            return


def factorise_bytes(values: np.ndarray) -> tuple[Ints, Ints]:
    """Encode values by first appearance, comparing bytes. Also return each code's first row."""
    n_words = max(1, -(-values.itemsize // 8))
    raw = np.ascontiguousarray(values).view(f"S{values.itemsize}")
    words = raw.astype(f"S{8 * n_words}", copy=False).view(np.int64).reshape(-1, n_words)
    words = np.require(words, requirements="A")
    codes, n_slots = np.empty(len(words), np.int64), _INITIAL_SLOTS
    while True:
        first_rows = np.empty(n_slots // 2, np.int64)
        if (count := _assign_codes(words, np.full(n_slots, -1), first_rows, codes)) >= 0:
            return codes, first_rows[:count]
        n_slots *= _GROWTH_FACTOR


@kernel
def _assign_codes(words: Ints2, slots: OutInts1, first_rows: OutInts1, codes: OutInts1) -> int:
    """Return the number of distinct rows, or -1 if `first_rows` cannot hold them.

    `slots` is a hash table of codes with linear probing, whose length is a power of two.
    """
    count, mask = 0, len(slots) - 1
    for row in range(len(words)):
        hashed = np.uint64(0)
        for k in range(words.shape[1]):
            hashed = (hashed ^ np.uint64(words[row, k])) * _MULTIPLIER
            hashed ^= hashed >> _HASH_SHIFT
        slot = np.int64((hashed * _MULTIPLIER) >> _HASH_SHIFT) & mask
        while slots[slot] >= 0:
            first, is_same = first_rows[slots[slot]], True
            for k in range(words.shape[1]):
                is_same &= words[row, k] == words[first, k]
            if is_same:
                break
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            if count == len(first_rows):
                return -1
            slots[slot], first_rows[count] = count, row
            count += 1
        codes[row] = slots[slot]
    return count


class IntegerIndex:
    """A hash table that numbers 64-bit integers in order of first appearance, across calls."""

    def __init__(self) -> None:
        self._slots, self._keys, self._count = np.empty(0, np.int32), np.empty(0, np.int64), 0
        self._min, self._max, self._is_direct = 2**63, -(2**63), False

    @property
    def keys(self) -> Ints:
        """The integer of each code."""
        return self._keys[: self._count]

    def encode(self, values: Ints) -> Ints:
        """Return the code of each value, adding those that are new."""
        codes = np.empty(len(values), np.int64)
        for first in range(0, len(values), _MAX_INSERTED_KEYS):
            block = values[rows := slice(first, first + _MAX_INSERTED_KEYS)]
            self._min = min(self._min, int(block.min()))
            self._max = max(self._max, int(block.max()))
            capacity = max(len(self._keys), 1 << (self._count + len(block)).bit_length())
            # In a narrow range, the low bits are a perfect hash.
            is_direct = self._max - self._min < 2 * capacity
            if (capacity, is_direct) != (len(self._keys), self._is_direct):
                keys, self._is_direct = self.keys, is_direct
                self._slots = np.full(2 * capacity, -1, np.int32)
                self._keys, self._count = np.empty(capacity, np.int64), 0
                self.encode(keys)
            table = self._slots, self._keys, self._count, is_direct
            self._count = _insert_keys(block, *table, codes[rows])
        return codes


@helper
def _mix_bits(word: Any) -> Any:
    hashed = np.uint64(word) * _MULTIPLIER
    return (hashed ^ (hashed >> _HASH_SHIFT)) * _MULTIPLIER


@kernel
def _insert_keys(
    values: Ints1, slots: OutCodes1, keys: OutInts1, count: int, is_direct: bool, codes: OutInts1
) -> int:
    """Write each value's code, and return the new count of keys. `slots` has linear probing."""
    mask, last = np.uint64(len(slots) - 1), len(values) - 1
    for row in range(len(values)):  # `codes` holds each value's first slot until it is probed.
        hashed = np.uint64(values[row]) if is_direct else _mix_bits(values[row]) >> _HASH_SHIFT
        codes[row] = hashed & mask
    for row in range(len(values)):
        prefetch(slots.ctypes.data + 4 * codes[np.uintp(min(row + PREFETCH_ROWS, last))])
        slot = np.uint64(codes[row])
        if not is_direct:
            upcoming = codes[np.uintp(min(row + PREFETCH_ROWS // 2, last))]
            prefetch(keys.ctypes.data + 8 * slots[np.uintp(upcoming)])
            while slots[slot] >= 0 and keys[np.uintp(slots[slot])] != values[row]:
                slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            slots[slot], keys[count] = count, values[row]
            count += 1
        codes[row] = slots[slot]
    return count


@kernel
def update_hashes(words: Ints1, hashes: OutInts1) -> None:
    """Mix one column into the hash of each row."""
    for row in range(len(words)):
        hashed = _mix_bits(hashes[row] ^ words[row])
        hashes[row] = hashed ^ (hashed >> _HASH_SHIFT)


@kernel
def hash_strings(data: _Bytes1, offsets: Ints1, seed: int, hashes: OutInts1) -> None:
    """Hash each `data[offsets[row] : offsets[row + 1]]`."""
    for row in range(len(hashes)):
        hashed = _mix_bits(seed + 1)
        for byte in data[offsets[row] : offsets[row + 1]]:
            hashed = (hashed ^ np.uint64(byte) ^ (hashed >> _HASH_SHIFT)) * _MULTIPLIER
        hashes[row] = hashed
