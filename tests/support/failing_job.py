"""The drivers and trainers that test_failures.py starts and ends. Each says what happens in lines of JSON."""

import ctypes
import json
import os
import signal
import sys
import time

from mishaps import pipeline, steps

import raydata_feed as rf

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


def say(value):
    print("\nsaid", json.dumps(value), flush=True)


def fork():
    """Starts a child that, like a DataLoader's worker, holds all of this process's sockets. It ends with its input."""
    if not os.fork():
        os.read(0, 1)
        os._exit(0)


def drive(folder, name):
    with rf.Feed(pipeline(folder), mode="ray", name=name, readers=1) as feed:
        fork()
        feed.join()


def train(name, linger=0):
    """Trains until the feed fails, and then takes `linger` seconds to save its work."""
    taken = []
    try:
        with rf.connect(name) as loader:
            for step in steps(loader):
                taken.append(step)
                if len(taken) == 30:
                    say("training")
    except rf.FeedError as error:
        say({"error": str(error), "steps": taken, "checkpoint": loader.state_dict()})
        time.sleep(linger)


def idle(name, rank, forks):
    with rf.connect(name, rank=rank) as loader:
        next(iter(loader))
        if forks:
            fork()
        say("training")
        time.sleep(300)


def hog(name, rank, seconds, count):
    with rf.connect(name, rank=rank) as loader:
        taken = list(steps(loader, 5))
        ctypes.PyDLL(None).sleep(seconds)  # PyDLL keeps the GIL
        say(taken + list(steps(loader, count)))


def end(name, ending):
    loader = rf.load(rf.range(1000).shuffle().batch(10), mode="ray", name=name, readers=1)
    next(iter(loader))
    say("training")
    input()
    if ending == "exception":
        raise RuntimeError("the model diverged")
    if ending == "ctrl-c":
        with loader:
            list(loader.steps(50))
            say("in its loop")
            list(loader.steps(1 << 60))
    return loader


if __name__ == "__main__":
    still_open = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
