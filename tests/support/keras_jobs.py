"""What test_keras.py runs in processes of their own: `keras_jobs.py SCENARIO FOLDER`, with KERAS_BACKEND set."""

import gc
import json
import os
import sys
import threading
import warnings
from pathlib import Path

if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it

import keras
import numpy as np
import pytest
from mishaps import wait_for

import raydata_feed as rf
from raydata_feed.integrations.keras import dataset

BACKEND = keras.backend.backend()
ROWS, STEP_ROWS, STEPS = 38, 4, 10


def rows(known=True):
    ids = np.arange(ROWS)
    data = rf.from_arrays({"id": ids, "x": np.eye(ROWS, dtype=np.float32), "y": ids / 8, "w": ids % 3 * 1.0})
    return (data if known else data.filter(lambda row: row["id"] != 7)).shuffle(seed=3)


class Counts(keras.layers.Layer):
    """Counts each row that passes through it in training, inside the compiled step."""

    def build(self, shape):
        self.bias = self.add_weight(shape=(), initializer="zeros")
        self.counts = self.add_weight(shape=(ROWS,), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.counts.assign_add(keras.ops.sum(x, axis=0))
        return keras.ops.sum(x * keras.ops.arange(ROWS, dtype="float32"), axis=1, keepdims=True) + 0 * self.bias


def new_model(**options):
    model = keras.Sequential([keras.Input((ROWS,)), Counts()])
    model.compile("sgd", "mae", **options)
    return model


class Trace(keras.callbacks.Callback):
    """(Keras's epoch, the rows that the model saw) and the checkpoint, after each step."""

    def __init__(self, train, stop_at=None):
        super().__init__()
        self.train, self.stop_at, self.steps, self.states = train, stop_at, [], []

    def counts(self):
        value = self.model.layers[0].counts.value
        return np.array(keras.ops.convert_to_numpy(value.addressable_data(0) if BACKEND == "jax" else value))

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        self.before = self.counts()
        if self.states and batch:
            assert self.train.state_dict() == self.states[-1]

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append((self.epoch, np.repeat(np.arange(ROWS), (self.counts() - self.before).astype(int)).tolist()))
        self.states.append(self.train.state_dict())
        self.model.stop_training = len(self.steps) == self.stop_at


def fit(model, train, stop_at=None, callbacks=(), **options):
    trace = Trace(train, stop_at)
    model.fit(train, callbacks=[trace, *callbacks], **{"verbose": 0} | options)
    return trace


def plain(data, epochs=3):
    with rf.load(data, rank=0, trainers=1, epochs=epochs) as loader:
        steps = [((e, sorted(b["id"].tolist())), loader.state_dict()) for e in loader.epochs() for b in loader]
    return [step for step, _ in steps], [state for _, state in steps]


def every_row_and_resumes(model, known):
    data = rows(known).batch(STEP_ROWS)
    steps, states = plain(data)
    with dataset(data, "x", "y") as train:
        trace = fit(model, train, epochs=3, verbose=1, validation_data=train)
        assert (trace.steps, trace.states) == (steps, states)
    for done in (7, STEPS):
        with dataset(data, "x", "y", resume=states[done - 1]) as train:
            with pytest.raises(ValueError, match=f"initial_epoch={done // STEPS}"):
                fit(model, train, epochs=3, initial_epoch=2)
            assert fit(model, train, epochs=3, initial_epoch=train.initial_epoch()).steps == steps[done:]
    with dataset(data, "x", "y") as train:
        assert fit(model, train, epochs=3, initial_epoch=2).steps == steps[2 * STEPS :]
    with dataset(data, "x", "y") as train:  # what Keras had read ahead at a stop comes first in the next fit
        seen = fit(model, train, stop_at=3).steps + fit(model, train).steps + fit(model, train).steps
        assert [ids for _, ids in seen] == [ids for _, ids in steps[: 2 * STEPS]]
    by_seven = [(index // 7, ids) for index, (_, ids) in enumerate(steps[:28])]
    with dataset(data, "x", "y") as train:
        with pytest.raises(ValueError, match="resume="):
            fit(model, train, epochs=4, steps_per_epoch=7, initial_epoch=1)
        assert fit(model, train, epochs=4, steps_per_epoch=7).steps == by_seven
        for done in (STEPS, 14, 17):
            train.load_state_dict(states[done - 1])
            resumed = fit(model, train, epochs=4, steps_per_epoch=7, initial_epoch=train.initial_epoch(7))
            assert resumed.steps == by_seven[done:]


def several_steps_an_execution():
    model, data = new_model(steps_per_execution=3), rows().batch(STEP_ROWS)
    steps, states = plain(data)
    for options, ends in [({}, [8, 10, 13, 16, 19, 20]), ({"steps_per_epoch": 7}, [7, 10, 13, 14])]:
        with dataset(data, "x", "y", resume=states[4]) as train:
            trace = fit(model, train, epochs=2, **options)
        assert trace.states == [states[end - 1] for end in ends]
        for (_, seen), first, end in zip(trace.steps, [5, *ends], ends, strict=False):
            assert seen == sorted(row for _, ids in steps[first:end] for row in ids)


def epochs_of_growing_length(model):
    lengths = iter([5, 14, 9, 9, 9, 9])
    eye = np.eye(ROWS, dtype=np.float32)
    data = rf.from_generator(lambda: ({"x": eye[row], "y": 0.0} for row in range(next(lengths)))).batch(STEP_ROWS)
    with dataset(data, "x", "y", readers_in="threads") as train:
        seen = [(epoch, row) for epoch, ids in fit(model, train, epochs=3).steps for row in ids]
    assert seen == [(epoch, row) for epoch, length in enumerate([5, 14, 9]) for row in range(length)]


def evaluation_and_prediction(model):
    for known in (True, False):
        data = rows(known).batch(STEP_ROWS)
        ids = np.concatenate([batch["id"] for batch in data])
        with dataset(data, "x", "y") as test:
            assert model.predict(test, steps=2, verbose=0)[:, 0].tolist() == ids[:8].tolist()
            assert model.predict(test, verbose=0)[:, 0].tolist() == ids.tolist()
            assert model.evaluate(test, verbose=0) == pytest.approx(ids.mean() * 7 / 8)
            with dataset(data, "x", "y") as train:
                history = model.fit(train, epochs=2, validation_data=test, validation_steps=3, verbose=0).history
                assert train.state_dict()["step"] == 2 * STEPS
            assert history["val_loss"] == pytest.approx([ids[:12].mean() * 7 / 8] * 2)
    weighted, ids = new_model(weighted_metrics=["mae"]), np.arange(ROWS)
    for remainder in ("keep", "pad"):
        with dataset(rows().batch(STEP_ROWS, remainder=remainder), "x", "y", "w") as test:
            assert weighted.evaluate(test, verbose=0)[1] == pytest.approx(np.average(ids, weights=ids % 3) * 7 / 8)


def structures_and_padding():
    tokens, scale = keras.Input((None,), name="tokens"), keras.Input((), name="scale")
    total = keras.ops.sum(tokens, axis=1) * scale
    items = [{"t": [1.0] * (1 + index // 12), "s": 2.0} for index in range(30)]
    for inputs, names in [
        ([tokens, scale], ["t", "s"]),
        ({"tokens": tokens, "scale": scale}, {"tokens": "t", "scale": "s"}),
    ]:
        with dataset(rf.from_items(items).padded_batch(2), names) as data:
            found = keras.Model(inputs, total).predict(data, verbose=0)
        assert found.tolist() == [2 * len(item["t"]) for item in items]


def backups(model, folder):
    data = rows().batch(STEP_ROWS)

    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), dataset(data, "x", "y") as train:
        fit(model, train, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(folder), Crash()])
    with dataset(data, "x", "y") as train:
        trace = fit(model, train, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(folder)])
        assert trace.steps == plain(data)[0][STEPS:]
        with pytest.raises(ValueError, match="save_freq='epoch'"):
            fit(model, train, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(folder, save_freq=2)])


def refusals(model):
    data, padded = rows().batch(STEP_ROWS), rows().batch(STEP_ROWS, remainder="pad")
    cases = [
        (lambda: dataset(rows(), "x"), "End it with .batch"),
        (lambda: dataset(data, "x", reader=2), "reader"),
        (lambda: dataset(data, "x", epochs=2), "Keras decides the epochs"),
        (lambda: model.fit(dataset(data, "x", "y"), class_weight={0: 2.0}), "would ignore class_weight"),
        (lambda: model.fit(dataset(data, "x"), np.zeros(ROWS)), "would ignore y"),
        (lambda: model.fit(dataset(data, "x", "label")), "the columns are"),
        (lambda: model.fit(dataset(rows().batch(99, remainder="drop"), "x", "y")), "no batch"),
        (lambda: model.predict(dataset(padded, "x", "y")), "remainder='keep'"),
        (lambda: new_model(metrics=["mae"]).evaluate(dataset(padded, "x", "y")), "weighted_metrics"),
        (lambda: model.predict(dataset(rf.from_items([{"x": [1]}, {"x": [1, 2]}]).batch(2), "x")), "padded_batch"),
    ]
    if BACKEND != "tensorflow":
        wide = rf.from_arrays({"x": np.full((2, ROWS), 2**31)}).batch(2)
        cases.append((lambda: model.predict(dataset(wide, "x")), "explicit_x64"))
    for call, message in cases:
        with pytest.raises((ValueError, TypeError, rf.FeedError), match=message):
            call()
    if BACKEND == "tensorflow":
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}})
        with pytest.raises(ValueError, match="jax or torch backend"):
            dataset(data, "x", "y").state_dict()
        del os.environ["TF_CONFIG"]


def feed_threads():
    return [thread.name for thread in threading.enumerate() if "fetcher" in thread.name]


def alone(folder):
    warnings.filterwarnings("error", "Your input ran out|`shuffle=True`")
    if BACKEND == "jax":  # Keras reads ahead of the model only on an accelerator
        from keras.src.backend.jax.trainer import JAXEpochIterator as Iterator

        direct = Iterator._get_iterator
        Iterator._get_iterator = lambda self: self._one_batch_ahead_iterator(direct(self))
    model = new_model()
    for known in (True, False):
        every_row_and_resumes(model, known)
    several_steps_an_execution()
    epochs_of_growing_length(model)
    evaluation_and_prediction(model)
    structures_and_padding()
    assert not feed_threads()
    refusals(model)
    backups(new_model(), folder / "backup")
    train = dataset(rows(known=False).batch(STEP_ROWS), "x", "y")
    model.fit(train, verbose=0)
    assert feed_threads()
    del train
    gc.collect()
    wait_for(lambda: not feed_threads())  # a dropped feed is closed on a thread of its own


def predictions(model, count):
    with dataset(rf.from_arrays({"x": np.eye(ROWS, dtype=np.float32)[:count]}).batch(2), "x", readers=1) as test:
        return model.predict(test, verbose=0)[:, 0].tolist()


def together(folder):
    """Two ranks. In JAX the counts are of the global batch, and in torch of the rank's own."""
    if BACKEND == "jax":
        from jax_jobs import join

        rank = join()
        with pytest.raises(ValueError, match="set_distribution first"):
            dataset(rows().batch(2), "x", "y").state_dict()
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        with pytest.raises(ValueError, match="remainder='pad'"):
            dataset(rows(known=False).batch(2), "x", "y").state_dict()
    else:
        import torch.distributed as dist

        with pytest.raises(ValueError, match="init_process_group first"):
            dataset(rows().batch(2), "x", "y").state_dict()
        dist.init_process_group("gloo")
        rank = dist.get_rank()
    model, found = new_model(weighted_metrics=["mae"]), {}
    with dataset(rows().batch(2), "x", "y", readers=1, name="both") as train:  # its two feeds need two names
        trace = fit(model, train, epochs=2, validation_data=train)
        found["unbroken"], found["states"] = trace.steps, trace.states
        found["mae"] = model.history.history["val_mae"]
        for done in (7, STEPS):
            train.load_state_dict(trace.states[done - 1])
            found[done] = fit(model, train, epochs=2, initial_epoch=train.initial_epoch()).steps
    found["predicted"] = predictions(model, 36 if BACKEND == "jax" else ROWS - 1)  # JAX's steps must be even
    # One model on both processes.
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], keras.distribution.list_devices())
    layouts = keras.distribution.LayoutMap(mesh)
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"))
    with dataset(rows().batch(STEP_ROWS), "x", "y", readers=1) as train:
        found["replicas"] = fit(new_model(), train, epochs=2).steps
    if BACKEND == "torch":
        dist.destroy_process_group()
    found["plain"], found["plain states"] = plain(rows().batch(STEP_ROWS), epochs=2)
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
