"""The way to a device. Without a GPU, the same code runs with the CPU as the device."""

from collections import deque

import numpy as np
import pytest

import raydata_feed as rf

torch = pytest.importorskip("torch")

from raydata_feed.loader.device import mover, streams, transfer  # noqa: E402
from raydata_feed.loader.outputs import device as device_output  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
ROWS = 203
DATA = rf.from_items(
    {
        "id": id,
        "x": np.full((2, 3), id, np.float16),
        "flag": id % 3 == 0,
        "small": np.uint16(id),
        "text": str(id),
        "tokens": np.arange(id % 5, dtype=np.int32) + id,
    }
    for id in range(ROWS)
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """For the CPU, it leaves out the short cut by which batches that are there already are not copied."""
    if request.param == "cpu":
        monkeypatch.setattr(device_output, "Tensors", lambda: device_output.DeviceTensors(torch.device("cpu"), ()))
    return request.param


@pytest.fixture
def transfers(monkeypatch):
    """The address of each transfer's buffer."""
    seen, next_buffer = [], transfer.Transfers._next_buffer

    def noting(self, size):
        buffer, memory = next_buffer(self, size)
        seen.append(memory.data_ptr())
        return buffer, memory

    monkeypatch.setattr(transfer.Transfers, "_next_buffer", noting)
    return seen


def batches(data, **options):
    with rf.load(data, format="torch", **options) as loader:
        return list(loader)


def plain(value):
    if isinstance(value, torch.Tensor):
        assert value.is_contiguous()
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return [(name, plain(each)) for name, each in value.items()]
    return (type(value), [plain(each) for each in value]) if isinstance(value, list | tuple) else value


LISTS = [
    {"gaps": [id] if id != 3 else None, "empty": [0.5] * (id == 5), "nested": [[id] * (1 + id % 2)] * id}
    for id in range(6)
]
SHAPES = {
    "whole columns": (DATA.shuffle().batch(16), {}),
    "odd sizes": (DATA.batch(7), {}),
    "offsets": (DATA.shuffle().batch(16), {"ragged": "offsets"}),
    "padded": (DATA.padded_batch(16, remainder="pad"), {}),
    "a language model's": (DATA.pack("tokens", 16).causal_lm().batch(4), {}),
    "a function's": (DATA.batch(16).map(lambda batch: (batch["x"], {"both": [batch["id"], batch["text"]]}, 3)), {}),
    "lists of all kinds": (rf.from_items(LISTS).batch(2), {}),
    "rows": (DATA.take(9), {}),
    "text alone": (DATA.select("text").batch(16), {}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_kept_batches_are_those_without_a_device(device, transfers, name):
    data, options = SHAPES[name]
    moved = batches(data, device=device, **options)
    assert plain(moved) == plain(batches(data, **options))
    assert len(transfers) <= len(moved) and bool(transfers) == (name != "text alone")


def test_many_batches_share_a_transfer_and_buffers_are_reused(device, transfers):
    data = rf.from_arrays({"x": np.arange(1 << 16), "y": np.arange(1 << 16, dtype=np.float32)}).shuffle().batch(64)
    with rf.load(data, format="torch", device=device, epochs=6) as loader:
        kept = [batch for _ in loader.epochs() for batch in loader]
    assert 6 <= len(transfers) < len(kept) / 20 and len(set(transfers)) == 2
    assert torch.equal(torch.cat([batch["x"] for batch in kept]), torch.cat([batch["y"] for batch in kept]).long())


@pytest.mark.parametrize("size", [16, 7])
def test_each_tensor_is_the_trainers_own(device, size):
    first, second, *rest = batches(DATA.batch(size), device=device)
    weight = torch.ones(1, device=device, requires_grad=True)
    loss = (first["x"] * weight).sum()
    for tensor in (first["id"], second["x"], *second["tokens"]):
        tensor.zero_()
    loss.backward()  # it would raise if it took `x` for changed
    assert weight.grad == 6 * sum(range(size)) and rest[0]["x"].min() == 2 * size
    assert first["id"].untyped_storage().nbytes() <= 16 * ROWS  # keeping it keeps no other column
    assert all(batch[name].data_ptr() % 16 == 0 for batch in rest for name in ("id", "x", "flag", "small"))


def test_a_functions_tensors_keep_their_kind(device):
    made = {
        "brain": torch.arange(6.0).bfloat16(),
        "channels last": torch.arange(48.0).view(1, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "every other": torch.arange(12).view(3, 4)[:, ::2],
        "repeated": torch.ones(3).expand(2, 3),
        "one": torch.tensor(True),
        "none": torch.ones(0, 3),
        "complex": torch.tensor([1j]).conj(),
        "learned": torch.ones(2, requires_grad=True),
        "sparse": torch.eye(2).to_sparse(),
    }
    (batch,) = batches(rf.range(1).batch(1).map(lambda _: made), device=device)
    for name, tensor in made.items():
        assert (batch[name].dtype, batch[name].device.type) == (tensor.dtype, device)
        assert torch.equal(batch[name].to_dense().cpu(), tensor.to_dense()), name
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last) and batch["learned"].requires_grad


def test_a_missing_integer_is_an_error_at_its_step(device):
    data = rf.from_arrays({"x": np.arange(64.0), "n": [*range(40), None, *range(23)]}).batch(16)
    with rf.load(data, format="torch", device=device) as loader:
        seen = []
        with pytest.raises(rf.FeedError, match=r"'n'.*default"):
            seen.extend(batch["x"][0].item() for batch in loader)
        assert seen == [0, 16]


class LaggingStream(streams.Stream):
    """Does its work only when it is waited for, as a busy GPU might."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.work, self.done = deque(), 0

    def mark(self):
        return self.done + len(self.work)

    def wait(self, mark):
        while self.done < (mark or 0):
            self.done += 1
            self.work.popleft()()


def test_a_buffer_is_not_written_before_its_copy_is_done(monkeypatch):
    def later(pinned, *_, **__):
        stream.work.append(lambda: landed.copy_(pinned))
        landed = torch.zeros_like(pinned)
        return landed

    stream, sent = LaggingStream(), [transfer.Cargo([np.full(9, number)]) for number in range(1, 8)]
    transfers = transfer.Transfers(stream)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", later)
        for cargo in sent:
            transfers.send([[cargo]])
    assert len(stream.work) == 2
    stream.wait(stream.mark())
    assert [cargo.tensor.tolist() for cargo in sent] == [[number] * 9 for number in range(1, 8)]


def test_transfers_wait_for_a_trainers_stream_that_is_far_behind():
    """Until that stream has read a batch, the batch's memory cannot be used again."""
    stream, lags = LaggingStream(), []
    stream.mark = lambda: None  # its own work takes no time, and what lags is the trainer's
    stream.hand_over = lambda *_: LaggingStream.mark(stream)
    moving = mover.Mover(stream)
    for step in range(9):
        _, arrival = moving.send([torch.tensor([step])])
        lags.append(len(stream.work))
        moving.receive(arrival)
        stream.work.append(lambda: None)
    assert lags == [min(step, mover.MOST_LAG) for step in range(9)]


LARGE = rf.range(4096).map_batches(lambda rows: {"x": rows["id"][:, None].repeat(4096, 1)}).batch(16)


@needs_gpu
def test_batches_are_right_while_the_trainers_stream_lags():
    with rf.load(LARGE, format="torch", device="cuda") as loader:
        torch.cuda._sleep(2_000_000_000)
        totals = [batch["x"].sum(dim=1) for batch in loader]
    assert torch.cat(totals).tolist() == [4096 * id for id in range(4096)]


@needs_gpu
def test_a_graph_is_captured_and_replayed_while_the_feed_runs():
    graph, given, totals = torch.cuda.CUDAGraph(), torch.zeros(16, 4096, dtype=torch.int64, device="cuda"), []
    with rf.load(LARGE, format="torch", device="cuda") as loader:
        with torch.cuda.graph(graph):
            total = given.sum(dim=1)
        for batch in loader:
            given.copy_(batch["x"])
            graph.replay()
            totals.append(total.clone())
    assert torch.cat(totals).tolist() == [4096 * id for id in range(4096)]
