import gzip
import random

import pytest
from folders import fill, rows_of, tar_bytes
from tuning import as_if_large

import raydata_feed as rf

COUNT = 1100  # more than the first samples that give the columns


def members(*extensions, ids=range(COUNT)):
    return [(f"{id:04}.{extension}", b"1") for id in ids for extension in extensions]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tar_packed_by_extension_is_refused(tmp_path, pack):
    fill(tmp_path, {"a.tar": pack(tar_bytes(members("cls", "jpg") + members("txt")))})
    for paths, columns in ((tmp_path, None), (tmp_path, ["cls"]), (as_if_large(tmp_path), ["cls", "txt"])):
        with pytest.raises(rf.DataError, match="the key '0000' comes again"):
            rf.read_webdataset(paths, columns=columns, on_error="skip")


def test_large_data_is_searched_when_its_other_parts_come(tmp_path):
    fill(tmp_path, {"a.tar": tar_bytes(members("cls") + members("txt"))})
    data = rf.read_webdataset(as_if_large(tmp_path), columns=["cls"])
    with pytest.raises(rf.DataError, match="the key '0000' comes again"):
        rows_of(data)


def test_one_late_member_is_found_in_small_data(tmp_path):
    found = members("cls", "txt")
    found.append(found.pop(-20))
    with pytest.raises(rf.DataError, match="the key '1090' comes again"):
        rf.read_webdataset(fill(tmp_path, {"a.tar": tar_bytes(found)}))


def test_large_data_whose_first_members_stand_alone_is_searched(tmp_path):
    first = [(f"{id:04}.{random.Random(id).choice(['jpg', 'png'])}", b"1") for id in range(COUNT)]
    assert len(rows_of(rf.read_webdataset(as_if_large(fill(tmp_path, {"a.tar": tar_bytes(first)}))))) == COUNT
    other = "0007.jpg" if first[7][0].endswith("png") else "0007.png"
    with pytest.raises(rf.DataError, match="the key '0007' comes again"):
        rf.read_webdataset(as_if_large(fill(tmp_path, {"a.tar": tar_bytes([*first, (other, b"1")])})))


def test_members_in_two_files_are_refused_but_keys_may_repeat(tmp_path):
    fill(tmp_path, {f"{name}.tar": tar_bytes(members(name, ids=range(5))) for name in ("cls", "jpg")})
    with pytest.raises(rf.DataError, match=r"the key '0000' has other members in 'cls\.tar'"):
        rf.read_webdataset(tmp_path, columns=["cls", "jpg"])
    whole = tar_bytes(members("cls", "jpg", ids=range(5)))
    assert len(rows_of(rf.read_webdataset(fill(tmp_path, {"cls.tar": whole, "jpg.tar": whole * 2})))) == 15


def test_metadata_and_side_files_are_no_samples(tmp_path):
    names = [
        "README.md",
        "0.cls",
        "__meta__/a.json",
        "0.txt",
        "./__a.b__",
        "__x.txt",
        "d/LICENSE.txt",
        "d/@eaDir/0.jpg",
    ]
    fill(tmp_path, {"a.tar": tar_bytes([(name, b"1") for name in [*names, "readme.cls", "readme.txt"]])})
    assert rows_of(rf.read_webdataset(tmp_path)) == [
        {"__key__": "0", "cls": 1, "txt": "1"},
        {"__key__": "__x", "cls": None, "txt": "1"},
        {"__key__": "readme", "cls": 1, "txt": "1"},
    ]
