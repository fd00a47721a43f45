"""The `raydata-feed` command. Each of its commands is a module with a docstring, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from raydata_feed.cli import convert, head, inspect, serve, status, stop, trace, verify
from raydata_feed.cli.messages import Remarks, describe
from raydata_feed.cli.terminal import remark, say

COMMANDS = {
    "inspect": inspect,
    "head": head,
    "verify": verify,
    "convert": convert,
    "trace": trace,
    "serve": serve,
    "status": status,
    "stop": stop,
}
FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        remark(f"error: {message}; see `{self.prog} --help`")
        raise SystemExit(MISUSED)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. A failure is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    logger, handler = logging.getLogger("raydata_feed"), Remarks()
    logger.addHandler(handler)
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        remark(f"error: {exit.code}")  # a served module's sys.exit("why")
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:  # or Python's last flush would complain
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return PIPE_CLOSED
    except Exception as error:
        remark(f"error: {describe(error)}")
        return FAILED
    finally:
        logger.removeHandler(handler)


def _run(argv: list[str]) -> int:
    parser = _Parser(prog="raydata-feed", description="Looks into, checks, converts and serves training data.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    if argv[:1] == ["--version"]:  # looked up only now, since a copy that Ray ships to a job may have no metadata
        say(importlib.metadata.version("raydata-feed"))
        return 0
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv[:1])  # exits, with the help or an error
    # Only a command's own parser can take flags between its paths.
    code: int = COMMANDS[argv[0]].run(commands.choices[argv[0]].parse_intermixed_args(argv[1:]))
    return code
