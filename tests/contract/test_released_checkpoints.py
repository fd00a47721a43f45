"""Checkpoints that release 0.2.0 wrote resume to the rows that followed them then. Never record these anew."""

import json
from dataclasses import replace

import pytest
from places import SUPPORT
from released.cases import CASES, LARGE_CASES
from released.data import write_large, write_small
from released.rows import run, summary

RECORDED = json.loads((SUPPORT / "released" / "checkpoints.json").read_text())
ON_RAY = ["csv_gzip-windows", "map-later_part", "mix-packed_sources", "mix-random_map_after"]


def keys_of(cases):
    return [key for key in RECORDED if key.partition("@")[0] in cases]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    write_small(folder)
    return folder


@pytest.fixture(scope="module")
def large_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released_large")
    write_large(folder)
    return folder


def check(key, folder, **options):
    case = (CASES | LARGE_CASES)[key.partition("@")[0]]
    checkpoint, expected = RECORDED[key]["checkpoint"], RECORDED[key]["then"]
    rows = case.step_rows
    shapes = {
        "nothing": [{"size": rows * 9 + 1}, {"size": 2, "trainers": 2}, {"size": rows * 4, "trainers": 2}],
        "step": [{"size": rows}, {"size": rows // 2, "trainers": 2}, {"size": rows // 3, "trainers": 3}],
        "batch": [{"size": rows}] * 3,
    }[case.keeps]

    one_epoch = replace(case, epochs=expected[0]["epoch"] + 1)  # the runs below go on into the later ones
    assert summary(run(one_epoch, folder, resume=checkpoint, readers=1, **shapes[0], **options)) == expected[:1]

    before = run(case, folder, load=checkpoint, steps=2, readers=3, **shapes[1], **options)
    assert [state["step"] for _, _, state in before] == [checkpoint["step"] + 1, checkpoint["step"] + 2]
    after = run(case, folder, resume=before[-1][2], readers=2, **shapes[2], **options)
    assert summary(before + after) == expected


def test_every_case_is_recorded():
    assert {key.partition("@")[0] for key in RECORDED} == set(CASES | LARGE_CASES)


@pytest.mark.parametrize("key", keys_of(CASES))
def test_resumes(key, folder):
    check(key, folder)


@pytest.mark.slow
@pytest.mark.parametrize("key", keys_of(LARGE_CASES))
def test_resumes_in_large_data(key, large_folder):
    check(key, large_folder)


@pytest.mark.slow
@pytest.mark.parametrize("key", ON_RAY)
def test_resumes_on_ray(key, folder, ray_cluster):
    check(key, folder, mode="ray")
