"""How well raydata_feed feeds a GPU, beside DataLoader and DALI: `python -m benchmarks gpu`.

`command` lists the trials, and `process` runs each in a process of its own. A trial is a function of `rates` or of
`checks`, which takes its batches from `sides`. `targets` judges the results. What only a GPU can run is in `device`.
"""
