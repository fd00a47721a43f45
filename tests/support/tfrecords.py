"""Reads TFRecord's framing apart from the package, to compare with it."""

import struct


def payloads_of(data):
    payloads, at = [], 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        payloads.append(data[at + 12 : at + 12 + length])
        at += length + 16
    return payloads
