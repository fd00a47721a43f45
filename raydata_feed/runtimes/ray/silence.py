"""Tells why a call has no answer. Where a process has gone, its host refuses connections; in an outage, nothing does.

After 20 s of an outage a host closes its connections, and cannot say so. A caller finds that out when it next sends, or
else only after six minutes. So whoever waits for an answer from another host must keep sending to it.
"""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterable
from typing import Literal
from urllib.parse import urlsplit

OUTAGE_SECONDS = 62  # Ray declares a node dead after about 61 s, so no longer outage ends well
PROBE_SECONDS = 2.0
MOST_SECONDS_A_CHECK = 6.0  # a longer gap means that this process was held up, as by a trainer that keeps the GIL


def host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise ValueError(
        f"The Ray address {address!r} is not host:port. Give the address that `ray start --head` printed, such as "
        "'head-node:6379', not that of the dashboard or of Ray Client."
    )


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def probe(address: str, timeout: float = PROBE_SECONDS) -> Literal["accepted", "refused", "unreachable"]:
    """What becomes of a connection. Raises ValueError if the address is not host:port."""
    try:
        socket.create_connection(host_and_port(address), timeout).close()
    except ConnectionRefusedError:
        return "refused"
    except OSError:
        return "unreachable"
    return "accepted"


class Silence:
    """One wait for an answer. Make it when the wait begins, and check it about once a second.

    `unexplained` is the seconds of it that no outage accounts for. An outage accounts for twice its length, since TCP
    doubles its pause each time that it sends again.
    """

    def __init__(self) -> None:
        self.unexplained = self._outage = 0.0
        self._checked = time.monotonic()

    def check(self, addresses: Iterable[str]) -> str | None:
        """Probes the addresses that the answer depends on. Returns the reason to give up, if there is one."""
        state, address = "accepted", ""
        for address in addresses:
            if (state := probe(address)) != "accepted":
                break
        before, self._checked = self._checked, time.monotonic()
        seconds = min(self._checked - before, MOST_SECONDS_A_CHECK)
        if state == "refused":
            return f"Ray does not answer at {address}: the connection was refused"
        if state == "unreachable":
            self._outage += seconds
            self.unexplained -= seconds
        else:
            self._outage = 0.0
            self.unexplained += seconds
        return f"{address} has been out of reach for {OUTAGE_SECONDS} s" if self._outage >= OUTAGE_SECONDS else None
