"""What test_jax.py runs in processes of their own: `jax_jobs.py SCENARIO`."""

import os
import sys

import jax
import numpy as np
import pytest

import raydata_feed as rf

ROWS, STEP_ROWS, STEPS = 100, 8, 13


def join():
    """Joins the job that two_processes.py started, by which JAX alone knows the rank."""
    address, rank = os.environ["TEST_COORDINATOR"], int(os.environ["TEST_PROCESS"])
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    return rank


def rows():
    ids = np.arange(ROWS)
    columns = {"id": ids, "grid": ids[:, None] * 4 + np.arange(4), "name": [f"row {each}" for each in ids]}
    return rf.from_arrays(columns).shuffle(seed=3)


def plain(steps):
    with rf.load(rows().batch(STEP_ROWS, remainder="pad"), rank=0, trainers=1) as loader:
        return [batch["id"][batch["_valid"]].tolist() for batch in loader.steps(steps)]


def sharding(devices, *spec):
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("a", "b")), jax.P(*spec))


def seen(loader, steps, by):
    """The rows of each step, as a compiled function gets them from all the devices."""
    whole, found = jax.jit(lambda batch: batch, out_shardings=by.update(spec=jax.P())), []
    for batch in loader.steps(steps):
        assert batch["grid"].sharding == by
        del batch["name"]
        batch = {name: np.asarray(each.addressable_data(0)) for name, each in whole(batch).items()}
        assert (batch["grid"] == batch["id"][:, None] * 4 + np.arange(4)).all()
        found.append(batch["id"][batch["_valid"]].tolist())
    return found


def refused(message, data, **options):
    options = {"format": "jax", "readers": 1} | options
    with pytest.raises((ValueError, TypeError, rf.FeedError), match=message), rf.load(data, **options) as loader:
        list(loader)


def alone():
    expected, devices = plain(20), np.array(jax.devices()).reshape(2, 2)
    with rf.load(rows().batch(STEP_ROWS), format="jax") as loader, jax.default_device(devices[1, 0]):
        batches = list(loader.steps(20))
    assert [batch["id"].tolist() for batch in batches] == expected
    assert batches[0]["id"].devices() == {devices[1, 0]}
    assert batches[0]["name"].tolist() == [f"row {each}" for each in expected[0]]
    by = sharding(devices, "a", "b")
    with rf.Feed(rows().batch(STEP_ROWS, remainder="pad")) as feed:
        assert seen(feed.loader(format="jax", sharding=by), 20, by) == expected
    pairs = rf.range(8).batch(4).map(lambda batch: (batch["id"], jax.numpy.asarray(batch["id"]) * 2))
    with rf.load(pairs, format="jax", sharding=by) as loader:
        _, doubled = next(iter(loader))
    assert (doubled.tolist(), doubled.sharding.spec) == ([0, 2, 4, 6], jax.P("a"))

    for value in (np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)):
        wide = rf.from_arrays({"n": np.array([0, value], value.dtype)}).batch(2)
        refused("column 'n' holds .*jax_enable_x64", wide)
        with jax.enable_x64(True), rf.load(wide, format="jax") as loader:
            assert next(iter(loader))["n"].tolist() == [0, value]
    with rf.load(rf.from_arrays({"n": [2**31 - 1, -(2**31)], "f": [np.inf, 0.5]}).batch(2), format="jax") as loader:
        assert jax.tree.map(lambda each: each.tolist(), next(iter(loader))) == {
            "n": [2**31 - 1, -(2**31)],
            "f": [np.inf, 0.5],
        }
    refused("missing value", rf.from_items([{"n": 1}, {"n": None}]).batch(2))
    refused("multiple of 2", rows().batch(3), sharding=by)
    refused("do not divide.*remainder='pad'", rf.range(9).batch(4), sharding=by)
    refused("may not divide", rf.range(8).filter(lambda row: True).batch(4), sharding=by)
    refused("End it with .batch", rows(), sharding=by)
    refused("format='jax'", rows().batch(4), sharding=by, format="numpy")
    refused("NamedSharding", rows().batch(4), sharding=jax.P("a"))
    refused("sharding= instead", rows().batch(4), device="cpu")


def together():
    """Two processes of two devices each."""
    rank, expected, devices = join(), plain(20), np.array(jax.devices()).reshape(2, 2)
    data, by = rows().batch(STEP_ROWS // 2, remainder="pad"), sharding(devices, ("a", "b"))
    with rf.load(data, format="jax", sharding=by, readers=1) as loader:
        found, states = [], {}
        for done in (5, STEPS, 20):
            found += seen(loader, done, by)
            states[done] = loader.state_dict()
        assert found == expected
    # Process 1 holds the first rows.
    by = sharding(devices[::-1], "a", "b")
    feed = None if rank else rf.Feed(data, mode="ray", trainers=2, name="reversed", readers=1, resume=states[5])
    with rf.connect("reversed", format="jax", sharding=by) as loader:
        assert (loader.data_rank, seen(loader, 20, by)) == (1 - rank, expected[5:])
    if feed is not None:
        feed.join()
        feed.close()
    # Both processes hold every row, and half of the columns.
    by, whole = sharding(devices, "b", "a"), rows().batch(STEP_ROWS, remainder="pad")
    with rf.load(whole, format="jax", sharding=by, readers=1, resume=states[STEPS]) as loader:
        assert seen(loader, 20, by) == expected[STEPS:]

    by, ragged = sharding(devices, "a"), rf.from_items([{"t": [1] * length} for length in range(1, 9)])
    refused("out of order", data, sharding=sharding(devices, ("b", "a")))
    refused("remainder='pad'", rf.range(9).batch(2), sharding=by)
    refused("spans 2 process", data, sharding=by, rank=0, trainers=1)
    refused("padded_shapes={'t': ", ragged.padded_batch(2), sharding=by)
    refused("Pad to a fixed length", ragged.padded_batch(2).map(lambda batch: batch), sharding=by)
    with pytest.raises(rf.FeedError, match="one of several ranks"):
        list(data)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
