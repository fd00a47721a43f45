"""The real coordinator, among fake readers and ranks, on a clock that jumps to the next event.

`schedules` draws what is to happen from a seed, `running` makes it happen, and `promises` judges the result.
"""
