"""Files from the programs that write token and Arrow files in practice."""

import numpy as np
import pytest
from arrays import documents, read_all, values

import raydata_feed as rf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(("dtype", "multimodal"), [(np.uint16, False), (np.int32, True)])
def test_megatron(tmp_path, dtype, multimodal):
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    expected = documents(200)
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "web_text_document.bin"), dtype, multimodal)
    for document in expected:
        lengths = [len(document) // 2, len(document) - len(document) // 2] if document else []
        builder.add_document(document, lengths, [0] * len(lengths))
    builder.finalize(str(tmp_path / "web_text_document.idx"))
    assert values(rf.read_tokens(tmp_path / "web_text_document"), "tokens") == expected
    assert next(iter(rf.read_tokens(tmp_path, 8)))["tokens"].dtype == dtype


def test_datasets(tmp_path):
    datasets, images = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    features = {
        "id": datasets.Value("int32"),
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((2, 2), "int16"),
    }
    rows = [
        {"id": id, "image": images.new("L", (2, 2), id), "label": id % 2, "grid": [[id, 1], [2, 3]]} for id in range(30)
    ]
    train = datasets.Dataset.from_list(rows, datasets.Features(features)).shuffle(seed=0)
    datasets.DatasetDict(train=train, test=train.select([0])).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    saved = datasets.load_from_disk(tmp_path)["train"]
    saved.filter(lambda row: row["label"])  # leaves a cache in the folder
    expected = saved.cast_column("image", datasets.Image(decode=False)).to_list()
    assert read_all(rf.read_arrow(tmp_path, split="train"))[0].to_pylist() == expected
    saved.to_parquet(tmp_path / "train.parquet")
    for data in rf.read_arrow(tmp_path, split="train"), rf.read_parquet(tmp_path / "train.parquet"):
        (batch,) = data.select("grid").batch(30)
        assert batch["grid"].shape == (30, 2, 2) and batch["grid"].tolist() == [row["grid"] for row in expected]


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_polars_and_pandas(tmp_path, compression):
    polars, pandas = pytest.importorskip("polars"), pytest.importorskip("pandas")
    columns = {"id": [1, 2, None], "text": ["a" * 30, None, "c"], "kind": ["x", "y", "x"], "ids": [[1], [], [2, 3]]}
    frame = polars.DataFrame(columns, schema_overrides={"kind": polars.Categorical})
    frame.write_ipc(tmp_path / "a.ipc", compression=compression)
    frame.write_ipc_stream(tmp_path / "b.arrows", compression=compression)
    frame = pandas.DataFrame(columns, index=[5, 3, 9]).astype({"id": "Int64", "kind": "category"})
    frame.to_feather(tmp_path / "c.feather", compression=compression)
    assert read_all(rf.read_arrow(tmp_path))[0].to_pydict() == {name: each * 3 for name, each in columns.items()}
