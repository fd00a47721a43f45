"""How the functions after `batch` reach a trainer in another process.

They may hold a lock or a whole model, so they are pickled only for a loader that is sent away, or once a rank asks for
them by `connect`.
"""

from __future__ import annotations

import pickle
from concurrent.futures import Future
from typing import TypeAlias

from raydata_feed.errors import FeedError, FeedTimeout
from raydata_feed.protocol.coordinator import Calls, Link
from raydata_feed.protocol.messages import FeedSpec
from raydata_feed.runtimes.cleanup import start_thread
from raydata_feed.stages.functions import FunctionStage

Functions: TypeAlias = tuple[tuple[FunctionStage, int], ...]  # each with its key

_FIX = "Call it in the training loop, give map a class that each trainer builds, or use load on every rank"


def pickled(functions: Functions) -> bytes:
    """Raises TypeError if one of them cannot be pickled."""
    from ray import cloudpickle

    try:
        return bytes(cloudpickle.dumps(functions))  # type: ignore[no-untyped-call, unused-ignore]
    except Exception as error:
        names = ", ".join(stage.label for stage, _ in functions)
        raise TypeError(f"{names} after batch cannot be pickled for another process: {error}. {_FIX}") from error


def unpickled(data: bytes) -> Functions:
    try:
        functions: Functions = pickle.loads(data)
    except Exception as error:
        raise FeedError(f"the functions after batch cannot be loaded in this process: {error!r}. {_FIX}") from error
    return functions


def send_on_request(link: Link, functions: Functions) -> None:
    """For the feed's creator: gives the coordinator the functions when the first rank asks for them."""

    def send() -> None:
        try:
            link.call(Calls.provide_functions, pickled(functions))
        except TypeError as error:
            link.call(Calls.provide_functions, FeedError(str(error)))

    def when_wanted(wanted: Future[None]) -> None:
        if wanted.exception() is None:
            start_thread("sender", send)  # this runs on a thread of Ray's, which a large model must not hold up

    link.call(Calls.functions_wanted).add_done_callback(when_wanted)


def requested(link: Link, spec: FeedSpec, timeout: float | None) -> Functions:
    """For a rank that has no dataset of its own: the functions of the feed's creator."""
    if not spec.has_functions:
        return ()
    try:
        return unpickled(link.call(Calls.functions).result(timeout))
    except TimeoutError:
        raise FeedTimeout(
            f"waited {timeout:g} s for the feed's process to send its functions after batch. Raise connect_timeout="
        ) from None
