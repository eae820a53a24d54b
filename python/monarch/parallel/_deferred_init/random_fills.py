"""This module replays `uniform_` and `normal_` in pieces, and passes over those that nobody needs.

Torch's CPU generator fills a tensor in order, and draws normal values 16 at a time. So a fill gives
the same values piece by piece, if each piece but the last is a multiple of 16 and none is shorter.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from monarch._torch.tensors import discard_random_words

FILLS = {torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default}
_GROUP = 16
_PIECE_ELEMENTS = 1 << 20
_PROBE_ELEMENTS = 100 * _GROUP


def fill_in_pieces(
    function: Any,
    arguments: tuple[Any, Any],
    generator: torch.Generator,
    total: int,
    dtype: torch.dtype,
    width: int,
    is_wanted: Callable[[int, int], bool],
) -> Iterator[tuple[int, Tensor]]:
    """Yields pieces of a fill of `total` elements, each a multiple of `width`, with their offsets.

    It may leave out those for whose first element and end `is_wanted` is false. Either way, the
    generator ends as it would after the whole fill.
    """
    args, kwargs = arguments
    size = max(_PIECE_ELEMENTS // (width * _GROUP), 1) * width * _GROUP
    scratch = torch.empty(min(total, size + _GROUP), dtype=dtype, device="cpu")
    words_each = _words_per_element(function, dtype)
    first = 0
    while first < total:
        count = size if total - first >= size + _GROUP else total - first
        if words_each and count % _GROUP == 0 and not is_wanted(first, first + count):
            discard_random_words(generator, words_each * count)
        else:
            yield first, function(scratch[:count], *args, **kwargs | {"generator": generator})
        first += count


@functools.cache
def _words_per_element(function: Any, dtype: torch.dtype) -> int:
    """Finds how many draws of 32 bits an element takes. It is 0 if that is no fixed number."""
    filling = torch.Generator().manual_seed(0)
    function(torch.empty(_PROBE_ELEMENTS, dtype=dtype, device="cpu"), generator=filling)
    for words in 1, 2, 4:
        discarding = torch.Generator().manual_seed(0)
        discard_random_words(discarding, words * _PROBE_ELEMENTS)
        if discarding.get_state().equal(filling.get_state()):
            return words
    return 0
