"""Lightning's Trainer in one process: the rows that the model sees are a plain loop's, wherever it is resumed."""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from importlib.metadata import entry_points

import numpy as np
import pytest

import raydata_feed as rf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::.*lightning")]
pytest.importorskip("lightning")

import torch  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402
from lightning_runs import Model, SaveEverywhere, data, ids, pl, trainer  # noqa: E402

from raydata_feed.integrations.lightning import DataModule  # noqa: E402

lengths = pytest.mark.parametrize("known", [True, False], ids=["length", "no length"])
cached_entry_points = functools.cache(entry_points)


@pytest.fixture(autouse=True)
def find_entry_points_once(monkeypatch):
    """Each new Trainer reads every installed package's metadata, which would take most of these tests' time."""
    monkeypatch.setattr("lightning.fabric.utilities.registry.entry_points", cached_entry_points)


def plain(dataset, epochs=3, limit=None):
    with rf.load(dataset) as loader:
        return [[e, i, ids(batch)] for e in range(epochs) for i, batch in enumerate(itertools.islice(loader, limit))]


def fit(dataset, resume=None, val=None, model=None, **options):
    model = model or Model()
    with rf.load(dataset, format="torch") as loader, contextlib.ExitStack() as stack:
        held_out = val and stack.enter_context(rf.load(val, format="torch"))
        trainer(**options).fit(model, loader, held_out, ckpt_path=resume)
    return model


SETTINGS = {
    "epochs": {},
    "max_steps": {"max_steps": 8, "max_epochs": -1},
    "accumulation": {"accumulate_grad_batches": 3},
    "limit": {"limit_train_batches": 3},
    "limit beyond the data": {"limit_train_batches": 9},
    "validation": {"val": True},
    "validation and max_steps": {"val": True, "max_steps": 10, "limit_train_batches": 4},
    "val_check_interval": {"val": True, "val_check_interval": 2},
}


@lengths
@pytest.mark.parametrize("name", SETTINGS)
def test_a_resume_from_any_hook_goes_on_as_a_plain_loop(tmp_path, known, name):
    options, saver = {"max_epochs": 2, **SETTINGS[name]}, SaveEverywhere(tmp_path)
    options["val"] = data(known, rows=10) if "val" in options else None
    expected = plain(data(known), 2, options.get("limit_train_batches"))
    expected = expected[: options.get("max_steps")]
    whole = fit(data(known), callbacks=[saver], **options)
    assert whole.seen == expected
    assert all(sorted(rows) == list(range(10)) for rows in whole.validations[1:])  # the first is the sanity check
    assert len(whole.validations) >= 3 * bool(options["val"])
    for path, done in saver.saved:
        model = fit(data(known), path, **options)
        assert model.seen == expected[done:], path.name
        assert model.weight == whole.weight, path.name
        assert sorted(model.validations[-1] if model.validations[1:] else range(10)) == list(range(10))


@lengths
@pytest.mark.parametrize("estimate", [False, True], ids=["", "estimated_stepping_batches"])
@pytest.mark.parametrize("saved", ["every step", "epoch's end", "after fit"])
def test_a_run_that_is_resumed_after_every_step(tmp_path, known, estimate, saved):
    seen, path = [], None
    for steps in range(1, 13):
        every = {"every_n_train_steps": 1} if saved == "every step" else {}
        saver = pl.callbacks.ModelCheckpoint(tmp_path / str(steps), **every)
        model = Model(estimate=estimate)
        fit(data(known), path, model=model, max_steps=steps, callbacks=[saver], enable_checkpointing=True)
        seen, path = seen + model.seen, saver.best_model_path
        if saved == "after fit":
            model.trainer.save_checkpoint(path)
    assert seen + fit(data(known), path).seen == plain(data(known))


@lengths
@pytest.mark.parametrize("step", [2, 4, 5])
@pytest.mark.parametrize("how", ["exception", "request_stop", "should_stop"])
def test_a_checkpoint_of_a_run_that_was_cut_off(tmp_path, known, step, how):
    def act(model):
        if len(model.seen) == step:
            if how == "exception":
                raise ZeroDivisionError
            model.trainer.should_stop = how == "should_stop"
            if how == "request_stop":
                model.trainer.train_dataloader.request_stop()

    model = Model(act)
    with pytest.raises(ZeroDivisionError) if how == "exception" else contextlib.nullcontext():
        fit(data(known), model=model, max_epochs=-1)
    model.trainer.save_checkpoint(tmp_path / "cut.ckpt")
    resumed = fit(data(known), tmp_path / "cut.ckpt")
    assert model.seen + resumed.seen == plain(data(known))
    assert resumed.weight == fit(data(known)).weight


def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("how", ["sanity check", "estimated", "reloaded", "train_dataloader", "other data"])
def test_a_checkpoint_of_a_resume_that_failed_before_its_first_step(tmp_path, how):
    saver = SaveEverywhere(tmp_path, ["batch_end"])
    first = fit(data(), callbacks=[saver], max_epochs=1)
    first.trainer.save_checkpoint(tmp_path / "end.ckpt")
    in_sanity_check = how in ("sanity check", "estimated", "reloaded")  # Lightning has none in mid-epoch
    path, done = (tmp_path / "end.ckpt", 5) if in_sanity_check else saver.saved[1]
    model = Model(estimate=how in ("estimated", "reloaded"))
    model.on_validation_start = model.train_dataloader = fail
    failing = trainer(
        callbacks=[pl.callbacks.OnExceptionCheckpoint(tmp_path)],
        enable_checkpointing=True,
        default_root_dir=tmp_path,
        reload_dataloaders_every_n_epochs=int(how == "reloaded"),
    )
    with rf.load(data(rows=7 if how == "other data" else 19), format="torch") as loader:
        with pytest.raises(ValueError if how == "other data" else ZeroDivisionError):
            failing.fit(model, None if how == "train_dataloader" else loader, range(1), ckpt_path=path)
        assert not model.seen
    with rf.load(data(), format="torch") as loader:
        trainer(max_epochs=2).fit(model := Model(), loader, ckpt_path=tmp_path / "on_exception.ckpt")
        assert (model.seen, loader.step) == (plain(data(), 2)[done:], 10)


@lengths
def test_a_stopped_feed_that_must_go_on_is_an_error(known):
    with pytest.raises(rf.FeedError, match="min_epochs"):
        fit(data(known), model=Model(lambda model: model.trainer.train_dataloader.request_stop()), min_epochs=2)


@lengths
@pytest.mark.parametrize("batch", [1, 3, 12])
def test_a_resume_with_another_batch_size_ends_the_epoch_with_the_data(tmp_path, known, batch):
    saver = SaveEverywhere(tmp_path, ["batch_end"])
    first = fit(data(known), callbacks=[saver], max_steps=2)
    second = fit(data(known, batch=batch), saver.saved[-1][0], callbacks=[saver], max_steps=3)
    third = fit(data(known), saver.saved[-1][0])

    def rows(seen):
        return [(epoch, row) for epoch, _, rows in seen for row in rows]

    assert rows(first.seen + second.seen + third.seen) == rows(plain(data(known)))


@pytest.mark.parametrize(("mode", "known"), [("max_size_cycle", True), ("min_size", False), ("max_size", False)])
def test_several_loaders(tmp_path, mode, known):
    def run(resume=None, **options):
        model = Model()
        with rf.load(data(known, rows=7), format="torch") as short, rf.load(data(known), format="torch") as long:
            loaders = CombinedLoader({"short": short, "long": long}, mode)
            trainer(max_epochs=2, **options).fit(model, loaders, ckpt_path=resume)
        return model.seen

    saver = SaveEverywhere(tmp_path)
    whole = run(callbacks=[saver])
    assert [[e, i, rows[1]] for e, i, rows in whole] == plain(data(known), 2, 2 if mode == "min_size" else None)
    for path, done in saver.saved:
        assert run(path) == whole[done:], path.name


@lengths
def test_a_second_fit_and_reloaded_loaders_go_on_with_the_next_epoch(known):
    class Reloading(Model):
        def train_dataloader(self):
            return rf.load(data(known), format="torch")

    model = Reloading()
    trainer(reload_dataloaders_every_n_epochs=1).fit(model)
    assert model.seen == plain(data(known))
    with rf.load(data(known), format="torch") as loader:
        for given in (loader, DataModule(data(known))):
            model, twice = Model(), trainer(max_epochs=1)
            twice.fit(model, given)
            twice.fit_loop.max_epochs = 3
            twice.fit(model, given)
            assert model.seen == plain(data(known))


@lengths
@pytest.mark.parametrize("estimate", [False, True], ids=["", "estimated_stepping_batches"])
def test_a_resume_with_loaders_that_are_reloaded(tmp_path, known, estimate):
    def run(resume=None, **options):
        model, module = Model(estimate=estimate), DataModule(data(known))
        trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1, **options).fit(model, module, ckpt_path=resume)
        return model

    saver = SaveEverywhere(tmp_path, ["batch_end", "epoch_end"])
    whole = run(callbacks=[saver])
    assert whole.seen == plain(data(known), 2)
    for path, done in saver.saved[3:8]:
        model = run(path)
        assert (model.seen, model.weight) == (whole.seen[done:], whole.weight), path.name


def test_a_reloaded_loader_is_dropped_without_garbage_collection():
    class Reloading(Model):
        def train_dataloader(self):
            loaders.add(loader := rf.load(data(known=False), format="torch"))
            return loader

    loaders = weakref.WeakSet()
    gc.disable()
    try:
        trainer(reload_dataloaders_every_n_epochs=1).fit(Reloading())
        assert len(loaders) <= 1
    finally:
        gc.enable()
        for loader in list(loaders):
            loader.close()


@lengths
@pytest.mark.parametrize("steps", [2, 5])
def test_a_checkpoint_after_a_test_still_holds_the_position(tmp_path, known, steps):
    model, first, module = Model(), trainer(max_steps=steps), DataModule(data(known), test=data(rows=7))
    first.fit(model, module)
    first.test(model, module, verbose=False)
    first.save_checkpoint(tmp_path / "tested.ckpt")
    assert model.seen + fit(data(known), tmp_path / "tested.ckpt").seen == plain(data(known))


@lengths
def test_overfit_batches_gives_the_same_batches_in_every_epoch(known):
    first = plain(data(known), 1, 2)
    assert fit(data(known), overfit_batches=2).seen == [[epoch, *step[1:]] for epoch in range(3) for step in first]


@lengths
def test_a_finished_run_resumes_to_nothing_at_the_feeds_epoch_limit(tmp_path, known):
    fit(data(known)).trainer.save_checkpoint(tmp_path / "end.ckpt")
    model = Model()
    with rf.load(data(known), format="torch", epochs=3) as loader:
        trainer().fit(model, loader, ckpt_path=tmp_path / "end.ckpt")
    assert not model.seen


def test_checkpoints_that_hold_only_the_loaders_own_state(tmp_path):
    saver = SaveEverywhere(tmp_path, ["batch_end", "epoch_end"])
    whole = fit(data(), callbacks=[saver], max_epochs=2)
    for path, done in saver.saved:
        checkpoint = torch.load(path)
        with rf.load(data()) as loader:
            list(loader.steps(done))
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [loader.state_dict()]
        torch.save(checkpoint, path)
        assert fit(data(), path, max_epochs=2).seen == whole.seen[done:], path.name


def test_what_could_not_resume_is_refused_before_the_first_step():
    model = Model()
    with rf.load(data(False), format="torch") as loader, rf.load(data()) as other:
        for given in (data(), torch.utils.data.DataLoader(loader, batch_size=None), loader.steps(3)):
            with pytest.raises(rf.FeedError, match=r"trainer.fit\(model, rf.load\(data"):
                trainer().fit(model, given)
        with pytest.raises(rf.FeedError, match="CombinedLoader"):
            trainer().fit(model, {"a": loader, "b": other})
    with rf.Feed(data(), trainers=2) as feed, pytest.raises(rf.FeedError, match=r"serves 2 rank.*DataModule"):
        trainer().fit(model, feed.loader(0))
    assert not model.seen
    with pytest.raises(TypeError, match="max_epochs"):
        DataModule(data(), epochs=2)


@lengths
def test_a_search_for_the_learning_rate_takes_no_rows_from_the_fit(tmp_path, known):
    model, module = Model(), DataModule(data(known))
    model.lr, tuned = 0.01, trainer(default_root_dir=tmp_path)
    pl.tuner.Tuner(tuned).lr_find(model, datamodule=module, num_training=3, update_attr=False)
    model.seen.clear()
    tuned.fit(model, module)
    assert model.seen == plain(data(known))


def test_a_loop_inside_a_hook_is_left_alone():
    counts = []
    fit(data(), model=Model(lambda _: counts.append(len(list(data())))), max_steps=2)
    assert counts == [5, 5]


@lengths
def test_a_hook_that_takes_over_the_training_loader_in_mid_epoch_is_an_error(known):
    with pytest.raises(rf.FeedError, match="second loader"):
        fit(data(known), model=Model(lambda model: next(iter(model.trainer.train_dataloader))))


@lengths
def test_a_hook_may_pass_over_the_training_loader_between_epochs(tmp_path, known):
    peek = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: next(iter(trainer.train_dataloader)))
    saver = SaveEverywhere(tmp_path, ["epoch_end"])
    whole = fit(data(known), callbacks=[peek, saver], max_epochs=2)
    assert sorted(row for _, _, rows in whole.seen for row in rows) == sorted([*range(19)] * 2)
    assert fit(data(known), saver.saved[0][0], max_epochs=2).seen == whole.seen[5:]


@lengths
def test_predict_sees_each_row_once(known):
    with rf.load(data(known), format="torch") as loader:
        assert trainer().predict(Model(), loader) == [rows for *_, rows in plain(data(known), 1)]


def test_the_data_module_serves_each_stage_and_closes_its_feeds():
    fit(data(), max_steps=1)
    before = set(threading.enumerate())
    module, model = DataModule(data(), data(rows=10), data(rows=7)), Model()
    assert "range" in str(module)
    with module.train_dataloader() as own:
        assert ids(next(iter(own))) == plain(data())[0][2]
    trainer().fit(model, module)
    assert model.seen == plain(data())
    assert trainer().validate(model, module, verbose=False) == [{"mean": pytest.approx(4.5)}]
    assert trainer().test(model, module, verbose=False) == [{"mean": pytest.approx(3)}]

    loaders = []
    failing = Model(
        lambda model: (loaders.extend([model.trainer.train_dataloader, model.trainer.val_dataloaders]), 1 / 0)
    )
    with pytest.raises(ZeroDivisionError):
        trainer().fit(failing, module)
    for loader in loaders:
        with pytest.raises(rf.FeedError, match="closed"):
            loader.stats()
    assert len(loaders) == 2
    assert set(threading.enumerate()) <= before


def test_the_epoch_in_which_files_are_added_ends_with_its_validation(tmp_path):
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "rows" / "b.npy", np.arange(12))

    def build():
        return rf.read_numpy(tmp_path / "rows").map(lambda row: {"id": next(iter(row.values()))}).batch(4)

    saver, model = SaveEverywhere(tmp_path, ["batch_end"]), Model()
    fit(build(), callbacks=[saver], max_epochs=1)
    np.save(tmp_path / "rows" / "a.npy", np.arange(12, 20))
    with rf.load(build(), format="torch", allow_changes=True) as loader, rf.load(data(), format="torch") as held_out:
        trainer(max_epochs=2, num_sanity_val_steps=0).fit(model, loader, held_out, ckpt_path=saver.saved[0][0])
    seen = [[id for epoch, _, rows in model.seen if epoch == number for id in rows] for number in range(2)]
    assert seen == [[*range(4, 12)], [*range(12, 20), *range(12)]]
    assert len(model.validations) == 2
