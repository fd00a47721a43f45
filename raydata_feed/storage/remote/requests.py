"""Requests to a store: side by side, tried again when they fail, and given up when their feed closes."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import pyarrow as pa

from raydata_feed.errors import DataError, FeedError
from raydata_feed.storage.tuning import DEFAULT, Tuning

CONCURRENCY = 24  # pyarrow's S3 client has 25 connections
ATTEMPTS = 10
REFUSED = "the store refused the request"
_GLANCE = 0.05  # how often a pause looks whether it is still wanted
_LASTING = re.compile(
    r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|INVALID_OBJECT_STATE"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|HTTP status (301|401|403)|CERTIFICATE_VERIFY_FAILED"
)

T = TypeVar("T")
R = TypeVar("R")


class Caller(NamedTuple):
    """On whose behalf this thread reads."""

    check_open: Callable[[], None] = lambda: None  # raises once the bytes are no longer wanted
    began: float = float("-inf")  # by time.monotonic; it trusts no earlier look at a file


_NOBODY = Caller()
_caller = ContextVar("caller", default=_NOBODY)
current_caller = _caller.get


@contextmanager
def reading_for(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def side_by_side(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` for each item. The first failure ends the rest and is raised. No thread outlives the call."""
    if len(items) <= 1:
        return [work(item) for item in items]
    caller, failures = current_caller(), list[BaseException]()
    results: dict[int, R] = {}
    waiting, lock = iter(enumerate(items)), threading.Lock()

    def check_open() -> None:
        caller.check_open()
        if failures:
            raise _Abandoned

    def serve() -> None:
        with reading_for(caller._replace(check_open=check_open)):
            try:
                while not failures:
                    with lock:
                        job = next(waiting, None)
                    if job is None:
                        return
                    results[job[0]] = work(job[1])
            except BaseException as error:
                failures.append(error)

    with ThreadPoolExecutor(CONCURRENCY, "raydata-feed-request") as threads:
        try:
            for worker in [threads.submit(serve) for _ in items[:CONCURRENCY]]:
                worker.result()
        except BaseException as error:  # Ctrl-C
            failures.insert(0, error)
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]


def persist(request: Callable[[], R], path: str, scrub: Callable[[str], str], tuning: Tuning = DEFAULT) -> R:
    """The result of `request`, or a DataError for `path` that is not chained to the store's own error."""
    check_open = current_caller().check_open
    for attempt in range(1, ATTEMPTS + 1):
        check_open()
        try:
            return request()
        except (FeedError, MemoryError):
            raise
        except Exception as error:  # a file system written in Python may raise anything
            text = scrub(str(error).strip() or type(error).__name__)
            refused = PermissionError | FileNotFoundError | IsADirectoryError | TypeError | pa.ArrowInvalid
            status = getattr(error, "status_code", None) or getattr(error, "status", None)  # Azure's, and aiohttp's
            lasting = isinstance(error, refused) or status in (401, 403) or bool(_LASTING.search(text))
        if lasting:
            raise DataError(f"{REFUSED} ({text}); check the path, region and credentials", path)
        pause = min(tuning.first_pause * 2 ** (attempt - 1), tuning.longest_pause)
        until = time.monotonic() + pause * random.SystemRandom().uniform(0.5, 1) * (attempt < ATTEMPTS)
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _GLANCE))
            check_open()
    raise DataError(f"the request failed {ATTEMPTS} times ({text}); check that the store can be reached", path)


class _Abandoned(BaseException):
    """Another request of the same call has failed."""
