"""A checkpoint of 0.2.0 over data that is now read otherwise resumes exactly, or is refused."""

import json

import pytest
from released.changed import RECORDED, REFUSED, RESUMED, ROWS, steps, write
from tuning import as_if_large

import raydata_feed as rf

SAVED = json.loads(RECORDED.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("changed"))
    return folder


def ids_after(data, checkpoint):
    return [ids for ids, _ in steps(data, checkpoint)]


@pytest.mark.parametrize("name", RESUMED)
def test_the_run_goes_on_skipping_what_it_skipped(name, folder):
    data = RESUMED[name](folder)
    assert ids_after(data, SAVED[name]["checkpoint"]) == SAVED[name]["then"]
    assert sum(map(len, ids_after(data, None))) == ROWS


def test_so_does_one_over_large_data_with_absent_features(folder):
    data = rf.read_tfrecord(as_if_large(folder / "absent"), on_error="skip")
    assert ids_after(data, SAVED["absent"]["checkpoint"]) == SAVED["absent"]["then"]


@pytest.mark.parametrize("name", REFUSED)
def test_other_types_are_refused_within_an_epoch(name, folder):
    data, checkpoint = REFUSED[name](folder), SAVED[name]["checkpoint"]
    with pytest.raises(ValueError, match="'position' to None"):
        steps(data, checkpoint)
    again = steps(data, checkpoint | {"position": None})
    assert sorted(id for ids, _ in again for id in ids) == list(range(ROWS))
    assert steps(data, again[-3][1]) == again[-2:]
