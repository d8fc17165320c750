"""The progress bar for long jobs."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

_advance_steps = contextvars.ContextVar[Callable[..., None] | None]("advance", default=None)


@contextlib.contextmanager
def progress_bar(is_shown: bool, **options: Any) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, loss=None, label=None)`, which advances the bar and shows those."""
    if not is_shown:
        yield lambda *_: None
        return
    from tqdm.auto import tqdm

    with tqdm(**options) as bar:

        def advance(count: int, loss: float | None = None, label: str | None = None) -> None:
            if label:
                bar.set_description_str(label)
            if loss is not None:
                bar.set_postfix(loss=loss, refresh=False)
            bar.update(count)

        yield advance


@contextlib.contextmanager
def track_steps(is_shown: bool) -> Iterator[None]:
    """Count this thread's calls to `report_step` in a bar. Their number is not known in advance."""
    with progress_bar(is_shown, unit=" steps") as advance:
        token = _advance_steps.set(advance)
        try:
            yield
        finally:
            _advance_steps.reset(token)


def report_step() -> None:
    """Advance the bar of the innermost `track_steps`, if there is one."""
    if advance := _advance_steps.get():
        advance(1)


def report_items(items: Iterable[Item], name: str, total: int) -> Iterator[Item]:
    """Yield `items`, and label the bar of `track_steps` with the number of each."""
    for number, item in enumerate(items, 1):
        if advance := _advance_steps.get():
            advance(0, None, f"{name} {number}/{total}")
        yield item
