"""The way of torch batches to a device. Only `streams.py`, and the choice of a decoder, need a GPU to run."""
