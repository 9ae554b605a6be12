"""Reading ahead on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch[T, U](work: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """`map`, computed up to `workers` items ahead on as many threads. With none, it is `map`."""
    if not workers:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers, "wmrt-loader") as pool:
        pending: deque = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
