"""The datasets of hugging_face_jobs.py, for tests that do not import the frameworks."""

import numpy as np

import raydata_feed as rf

ROWS = 27  # in steps of 4 rows, an epoch has 7, and an accumulation of 2 does not divide it


def numbers(rows=ROWS):
    return rf.range(rows).shuffle(seed=3)


def sentence(row):
    """Its first token is the row's number."""
    tokens = np.array([row["id"], *range(1, 2 + row["id"] % 4)], np.int32)
    return {"input_ids": tokens, "labels": tokens, "unused": "text"}


def sentences(rows=ROWS):
    return numbers(rows).map(sentence)


def filtered():
    return sentences(ROWS + 3).filter(lambda row: row["input_ids"][0] < ROWS)
