"""Queues that threads and processes fill and drain.

state.py has all the rules and never waits. A home holds one state: this process (homes.py), or an actor once the queue
has been pickled (on_ray.py, actor.py). queue.py does the waiting, in the same way for both.
"""

from raydata_feed.api.queues.queue import FIFOQueue, Queue, RandomShuffleQueue

__all__ = ["FIFOQueue", "Queue", "RandomShuffleQueue"]
