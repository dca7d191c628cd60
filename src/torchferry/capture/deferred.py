"""Where a schema says `int` or `float`, PyTorch freezes a number on its way to the recorder. This puts it back."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torchferry.capture import sites
from torchferry.capture.conditions import CaptureBuilder, Place
from torchferry.capture.operators import Arguments, flatten, shaped_like
from torchferry.ops import Translation


def settle_deferred(
    g: CaptureBuilder, translation: Translation | None = None, arguments: Arguments | None = None
) -> None:
    """Hand each number to the call that it was meant for, if that is plain. Otherwise it is frozen."""
    by_example: dict[tuple[type, Any], list[tuple[Any, Place]]] = defaultdict(list)
    for number, place in g.deferred:
        by_example[type(number.hint), number.hint].append((number, place))
    g.deferred = []
    for equals in by_example.values():
        same_call = translation and all(place.stack[:1] == sites.stack(g.top)[:1] for _, place in equals)
        if not (
            same_call and translation and _restored([number for number, _ in equals], translation, arguments or {})
        ):
            for number, place in equals:
                number.freeze(place)


def _restored(numbers: list[Any], translation: Translation, arguments: Arguments) -> bool:
    """`numbers` are equal for the example, so only their count and order can tell where each went."""

    def matches(x: Any) -> bool:
        return type(x) is type(numbers[0].hint) and x == numbers[0].hint

    spots = [key for key in arguments for x in flatten(arguments[key]) if matches(x)]
    # They keep their order within a list, but not from one argument to the next.
    interchangeable = len({getattr(number, "size", number) for number in numbers}) == 1
    certain = len(spots) == len(numbers) and (interchangeable or len(set(spots)) == 1)
    if not certain or any(map(translation.wants_concrete, spots)):
        return False
    supply = (number.wrapped() for number in numbers)
    for key in dict.fromkeys(spots):
        arguments[key] = shaped_like(
            arguments[key], (next(supply) if matches(x) else x for x in flatten(arguments[key]))
        )
    return True
