"""Packing and bucketing sequences of tokens."""
