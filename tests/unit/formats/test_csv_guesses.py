"""What read_csv works out by itself changes and loses nothing, and where it cannot tell, its error names both ways."""

import gzip
from functools import partial

import pytest
from csv_files import columns, read_contents
from tuning import as_if_large

import raydata_feed as rf


@pytest.fixture
def read(tmp_path):
    return partial(read_contents, tmp_path)


def refusal(call):
    """The arguments that the error names, by name."""
    with pytest.raises(rf.DataError) as caught:
        columns(call())
    return {fix.name: fix.value for fix in caught.value.fixes}


def column_of(values, delimiter=","):
    quote = '"' * (delimiter == ",")
    return f"text{delimiter}v\n" + "".join(f"row {at}{delimiter}{quote}{v}{quote}\n" for at, v in enumerate(values))


@pytest.mark.parametrize(
    ("values", "delimiter", "mark"),
    [
        (["1", "3,10", "2", "3,1"], ",", "decimal"),
        (["1", "3,10", "2", "3,1"], ";", "decimal"),
        (["27", "8,20", "4", "0,15"], "\t", "decimal"),
        (["1", "2,3"], "|", "decimal"),
        (["1,2", "3,4"], ",", "decimal"),
        (["305", "101,202", "101,202,303"], ",", "thousands"),
    ],
)
def test_lists_of_ids_are_not_taken_for_numbers(read, values, delimiter, mark):
    content = column_of(values, delimiter)
    fixes = refusal(lambda: read(content))
    assert columns(read(content, types=fixes["types"]))["v"] == values
    numbers = [float(value.replace(",", "." if mark == "decimal" else "")) for value in values]
    assert columns(read(content, **{mark: fixes[mark]}))["v"] == numbers


@pytest.mark.parametrize(
    ("values", "delimiter"),
    [
        (["3", "2,50", "4,99"], ";"),
        (["1,5", "2,25"], "\t"),
        (["1", "3,05", "2,5"], ","),
        (["1", "-3,5"], ","),
        (["12,50", "3,99"], ","),
        (["5,1", "3", "4,4"], ","),
        ([f"{100 + at},{1 + at % 9}" for at in range(20)] + ["7"], ","),
    ],
)
def test_decimal_commas_that_no_list_would_have(read, values, delimiter):
    assert columns(read(column_of(values, delimiter)))["v"] == [float(value.replace(",", ".")) for value in values]


@pytest.mark.parametrize(
    "values",
    [
        ["1", "3,10", "2,4,7", *"12345678"],
        ["113803", "A/5 21171", "373450", "PC 17599", "330877", "17463"],
        ["2", "3", "4", "5more"] * 30,
        ["1984", "Emma", "Dune"],
        [f"{at:05}" for at in range(50)] + ["none given"],
        [f"C{at}" if at % 20 == 0 else str(at) for at in range(500)],
    ],
)
def test_text_with_numbers_in_it_stays_text(read, values):
    assert columns(read(column_of(values)))["v"] == values


@pytest.mark.parametrize(
    ("usual", "odd", "places"),
    [
        (lambda at: at + 0.5, "unknown", [3]),
        (lambda at: at + 0.5, "12,5", [700]),
        (lambda at: at + 0.5, "1.2.3", [700]),
        (lambda at: at, "12 kg", [0, 500]),
        (lambda at: at, "refused", range(0, 1000, 4)),
        (lambda at: at % 2, "Missing", range(300)),
        (lambda at: at % 2 == 0, "maybe", [999]),
    ],
)
def test_odd_values_do_not_make_a_column_text(read, usual, odd, places):
    values = [odd if at in places else usual(at) for at in range(1000)]
    content = "id,v\n" + "".join(f'{at},"{value}"\n' for at, value in enumerate(values))
    assert "types" in refusal(lambda: read(content))
    assert columns(read(content, na_values=[odd]))["v"] == [None if value == odd else value for value in values]
    assert columns(read(content, types={"v": "str"}))["v"] == list(map(str, values))


def test_the_error_spells_out_the_marker(read):
    fixes = refusal(lambda: read(column_of([1, "?", 2, "unknown", 3]), na_values=["?"]))
    assert fixes == {"types": {"v": "str"}, "na_values": ["?", "unknown"], "on_error": "skip"}


def test_usual_markers_in_other_letter_cases(read):
    assert columns(read(column_of([1, "na", "Null", "NONE", "<NA>"])))["v"] == [1, None, None, None, None]


STRAY = 'id\ttext\tlabel\n1\t"Wait\t0\n2\tplain\t1\n\n3\tnoon."\t0\n4\tmore\t1\n'


@pytest.mark.parametrize("content", [STRAY, STRAY.replace("\t", ","), STRAY.replace("\n", "\r\n").replace("\t", ";")])
def test_stray_quotes_do_not_join_rows(read, content):
    with pytest.raises(rf.DataError, match=r"line 2.*quote='\"'.*quote=None"):
        read(content, on_error="skip")
    assert columns(read(content, quote=None))["text"] == ['"Wait', "plain", 'noon."', "more"]
    assert columns(read(content, quote='"'))["id"] == [1, 4]


@pytest.mark.parametrize("large", [False, True])
def test_stray_quotes_far_into_a_file(read, large):
    content = STRAY.replace("label\n", "label\n" + f"0\t{'x' * 200}\t0\n" * 6000)
    with pytest.raises(rf.DataError, match=r"line 6002.*quote=None"):
        columns(read(content, large=large))


def test_quoted_speech_in_a_tsv_file_that_does_not_quote(read):
    content = 'text\tlabel\nhe said "no" twice\t0\n"Never again."\t1\n'
    assert "quote" in refusal(lambda: read(content))
    assert columns(read(content, quote=None))["text"][1] == '"Never again."'


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ('name,address\nAnn,"12 Main St\nSpringfield, IL"\n', "12 Main St\nSpringfield, IL"),
        ('id,text\n1,"one\ntwo,three"\n', "one\ntwo,three"),
        ('kind,text\nx,"a,b"\ny,"one\ntwo,three"\n', "one\ntwo,three"),
        ('id\ttext\n1\t"one\ntwo"\n', "one\ntwo"),
        ('\ufeff"id"\t"text"\n"1"\t"one"\n', "one"),
        ('id\ttext\n1\t5" disk\n2\t"a ""b"""\n', 'a "b"'),
    ],
)
def test_real_quoting_is_not_doubted(read, content, last):
    assert list(columns(read(content)).values())[1][-1] == last


@pytest.mark.parametrize(
    "rows",
    [
        [f"img/{at:03}.jpg,mask/{at:03}.png" for at in range(5)],
        ["tabby.jpg,cat", "beagle.JPG,dog", "robin.jpg,bird"],
        ["scan_001,left", "scan_017,right"],
        ["https://a.example/x", "https://b.example/y"],
        ["9f86d081884c,spam", "a665a4592042,ham"],
        ["Go.\tVa !", "Run!\tCours !", "I see.\tJe vois."],
        ["Who wrote it?\tHomer", "Where is it?\tGreece"],
        # A word in place of the first row's number.
        ["cat,unknown", "dog,3", "bird,4"],
        ["cat,NA", "dog,3", "bird,4"],
        ["1.5,missing,#DIV/0!", "2.5,3,1", "3.5,4,1"],
        ["7,refused,London", "8,3,Paris", "9,4,Rome"],
        ["2024-01-01,closed", "2024-01-02,3", "2024-01-03,4"],
        ["img/001.jpg,blurred", "img/002.jpg,3", "img/003.jpg,4"],
    ],
)
def test_a_first_row_is_not_taken_for_a_header(read, rows):
    content = "\n".join(rows)
    assert {"names", "header"} <= refusal(lambda: read(content)).keys()
    assert len(columns(read(content, header=False, columns=["column_1"]))["column_1"]) == len(rows)


@pytest.mark.parametrize(
    "content",
    [
        "image,mask\nimg/1.jpg,mask/1.png\n",
        "col1,col2\nval1,val2\nval3,val4\n",
        "sentence1,sentence2\nIt rains.,It is wet.\n",
        "Why did you come?,user.name\nFor the food.,ann\n",
        "id,What would you like to ask us?\n1,Is it free?\n2,When is it open?\n",
        "#,name\n1,Ann\n2,Bo\n",
        "model,error\nsmall,0.5\nlarge,0.25\n",
        "region,Total\nnorth,3\nsouth,4\n",
        "Na,K\n140,4.1\n138,3.9\n",
        "id,age,2020\n1,30,5\n2,40,6\n",
    ],
)
def test_headers_above_text(read, content):
    assert list(columns(read(content))) == content.splitlines()[0].split(",")


@pytest.mark.parametrize("title", ["", "Export\n\n"])
@pytest.mark.parametrize("gap", ["", "\n", ",\n"])
@pytest.mark.parametrize("first", [0, 1, 3, 25])
def test_exports_pasted_together(read, title, gap, first):
    rows = [f"{at},{at}.5\n" for at in range(50)]
    content = title + "".join(["id,x\n", *rows[:first], gap, "id,x\n", *rows[first:]])
    assert columns(read(content))["id"] == list(range(50))


@pytest.mark.parametrize("above", ["id,y\n0,0.5\n1,1.5\n\n", "0,0.5\n\n", "ID,X\n0,0.5\n\n"])
def test_rows_above_a_header_are_not_taken_for_titles(read, above):
    table = "id,x\n" + "".join(f"{at},{at}.5\n" for at in range(30))
    for files in ([above + table], [table, above + table]):
        with pytest.raises(rf.DataError):
            columns(read(*files))
    assert columns(read(above + table, skip_rows=above.count("\n")))["id"] == list(range(30))


@pytest.mark.parametrize("title", ["Year,2024\n\n", "Exported,2024-05-01\nVersion,2\n\n"])
def test_titles_with_numbers(read, title):
    assert columns(read(title + "name,count\nAnn,3\nBo,4\n")) == {"name": ["Ann", "Bo"], "count": [3, 4]}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_small_data_is_typed_by_all_its_rows(read, pack):
    early = f"{'x' * 200},1,2,3,,true\n" * 6000
    late = "x,1.5,007,99999999999999999999,2.5,false\n"
    found = columns(read(pack(f"text,a,b,c,d,e\n{early}{late}".encode())))
    assert [repr([values[0], values[-1]]) for values in list(found.values())[1:]] == [
        "[1.0, 1.5]",
        "['2', '007']",
        f"['3', '{'9' * 20}']",
        "[None, 2.5]",
        "[True, False]",
    ]


def test_late_words_in_small_data(read):
    early = "text,v\n" + "".join(f"{'x' * 200},{at}\n" for at in range(6000))
    with pytest.raises(rf.DataError, match=r"line 6002.*'oops'"):
        columns(read(early + "x,oops\n"))
    with pytest.raises(rf.DataError, match=r"line 6002.*lists"):
        read(early + 'x,"3,10"\n')
    assert columns(read(early + "".join(f"x,A{at}\n" for at in range(500))))["v"][5999:6001] == ["5999", "A0"]


def test_whole_numbers_with_a_point_fit_integers_in_large_data(read):
    early = "text,v\n" + f"{'x' * 200},1\n" * 6000
    assert repr(columns(read(early + "x,17.0\nx,-2.00\n", large=True))["v"][-2:]) == "[17, -2]"
    for late in ("17.01", "17.10", "17.000"):
        assert refusal(lambda late=late: read(f"{early}x,{late}\n", large=True))["types"] == {"v": "float64"}


def shards(folder, count, odd, content, pack=bytes):
    for at in range(count):
        (folder / f"{at:03}.csv").write_bytes(pack((content if at == odd else f"id,x\n{at},1\n").encode()))
    return folder


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("count", "odd", "paths"), [(40, 0, str), (40, 21, as_if_large), (260, 21, str)])
def test_a_column_that_one_file_adds(tmp_path, pack, count, odd, paths):
    found = columns(rf.read_csv(paths(shards(tmp_path, count, odd, f"ID,x,extra\n{odd},1,0.5\n", pack))))
    assert found["id" if odd else "ID"] == list(range(count))
    assert found["extra"] == [0.5 if at == odd else None for at in range(count)]


def test_a_wider_type_in_a_file_outside_the_sample(tmp_path):
    assert columns(rf.read_csv(shards(tmp_path, 40, 21, "id,x\n21,0.5\n")))["x"][20:22] == [1.0, 0.5]


def test_a_column_that_one_of_very_many_files_adds(tmp_path):
    paths = as_if_large(shards(tmp_path, 260, 21, "id,x,extra\n21,1,0.5\n"))
    with pytest.raises(rf.DataError, match=r"021\.csv") as caught:
        columns(rf.read_csv(paths, on_error="skip"))
    wider, types, narrower = caught.value.fixes
    assert columns(rf.read_csv(paths, columns=wider.value, types=types.value))["extra"][20:22] == [None, 0.5]
    assert list(columns(rf.read_csv(paths, columns=narrower.value))) == ["id", "x"]


def test_a_column_that_may_have_been_renamed(read):
    files = "id,label\n1,5\n", "id,target\n2,6\n"
    fixes = refusal(lambda: read(*files))
    assert columns(read(*files, columns=fixes["columns"])) == {"id": [1, 2], "label": [5, None], "target": [None, 6]}
    assert columns(read(*files, names=fixes["names"], header=True)) == {"id": [1, 2], "label": [5, 6]}
