"""FixedLen and VarLen: how they print, and what they refuse."""

import numpy as np
import pytest
from example_reference import FEATURES

from raydata_feed import FixedLen, VarLen
from raydata_feed.formats.tfrecord.example import ExampleParser


def test_features_print_as_code():
    for feature in [*FEATURES.values(), FixedLen("float32", 2, np.array([-np.inf, 1])), FixedLen("str", default=b"'")]:
        assert {eval(repr(feature))} == {feature}
    with pytest.raises(AttributeError):
        FixedLen("int64").dtype = "str"


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: VarLen("int32"), ValueError, "'int32'"),
        (lambda: FixedLen(int), TypeError, "dtype"),
        (lambda: FixedLen("int64", (-1,)), ValueError, "VarLen"),
        (lambda: FixedLen("int64", (2**20, 2**20)), ValueError, "at most"),
        (lambda: FixedLen("int64", default=0.5), TypeError, "0.5"),
        (lambda: FixedLen("int64", default=2**63), ValueError, "does not fit"),
        (lambda: FixedLen("float32", default=1e39), ValueError, "does not fit"),
        (lambda: FixedLen("str", default=b"\xff"), ValueError, "UTF-8"),
        (lambda: FixedLen("int64", 3, [1, 2]), ValueError, "2 values"),
        (lambda: FixedLen("int64", (2, 3), np.zeros((3, 2), int)), ValueError, r"shape \(3, 2\)"),
        (lambda: FixedLen("int64", default=0, nullable=True), ValueError, "nullable"),
        (lambda: ExampleParser({"a": "int64"}), TypeError, "FixedLen or a VarLen"),
        (lambda: ExampleParser(["a"]), TypeError, "dict"),
    ],
)
def test_wrong_arguments_are_refused(make, error, text):
    with pytest.raises(error, match=text):
        make()
