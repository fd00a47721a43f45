"""Keeps a loader exact inside Lightning's Trainer, with no adapter. It never imports Lightning.

Lightning's public hooks do not suffice: it fetches a batch ahead, does not load a loader's state at an epoch's end, and
miscounts epochs after some resumes. So this package, and no other, uses private names of its fit loop.
"""
