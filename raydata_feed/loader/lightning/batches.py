"""What Lightning's fit loop iterates over in place of a loader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from raydata_feed.errors import EpochLimitReached, FeedError
from raydata_feed.loader.accessors import next_pass_start
from raydata_feed.loader.client import Delivery
from raydata_feed.loader.loader import Loader, next_pass, usual_steps
from raydata_feed.loader.progress import checkpoint_after, rows_in_steps
from raydata_feed.plan.checkpoint import Checkpoint

_Mark = tuple[Checkpoint, int, Delivery | None]  # the arguments of checkpoint_after
_STOPPED = "the feed has stopped, and the Trainer goes on because of min_epochs or min_steps"


class TrainingBatches:
    """A loader whose checkpoint is that of the model's weights, however far Lightning has fetched.

    The state has one more key, "lightning": the Trainer's `epoch` and the `batches` of it that are done, and the `rows`
    that all ranks have had of the feed's epoch.
    """

    def __init__(self, loader: Loader, loop: Any):
        self.loader, self._loop = loader, loop
        self.length: int | None
        try:
            # Once: a length that appeared in a later epoch would change how Lightning counts.
            self.length = usual_steps(loader)
        except TypeError:
            self.length = None
        self.stopped = False
        self.idle = False  # in a resumed epoch of which only validation or the last hooks are left
        self._marks: dict[int, _Mark] = {}  # by the batches of the Trainer's epoch taken; only the latest few
        self._epoch = self._rows_before = 0
        self._ended = self._one_a_step = False

    def __getattr__(self, name: str) -> Any:
        """`trainer.train_dataloader` gives this object, so it has the loader's public names."""
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the steps in an epoch are not known")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        from raydata_feed.loader.lightning.attaching import intercept

        if (instead := intercept(self.loader, self)) is not None:
            return instead
        loop = self._loop
        if self.stopped:
            raise FeedError(_STOPPED)
        taken = loop.epoch_loop.batch_progress.current.ready  # not 0 after a resume, or if a short loader is repeated
        if self._marks:
            self._rows_before = 0
        if not taken:
            self._marks.clear()
            if loop.trainer.overfit_batches and not self.loader._spec.steps.eager:
                self.go_to_epoch(0)  # it asks for the same batches in every epoch
        self._marks.setdefault(taken, (next_pass_start(self.loader), 0, None))
        self._epoch, self._ended = loop.epoch_progress.current.processed, False
        self._one_a_step = hasattr(loop._data_fetcher, "batches")  # false if training_step takes a dataloader_iter
        self.idle = self.idle and loop.is_resuming
        return iter(()) if self.idle else self._batches(taken)

    def _batches(self, taken: int) -> Iterator[Any]:
        loader, marks, trainer = self.loader, self._marks, self._loop.trainer
        try:
            batches = next_pass(loader)
        except EpochLimitReached:
            if self._loop.done:  # a finished run was resumed, and Lightning only fetches ahead
                return
            raise
        passes = loader._passes
        for batch in batches:
            taken += 1
            marks[taken] = (loader._start, *loader._taken)
            marks.pop(taken - trainer.accumulate_grad_batches - 2, None)
            yield batch
        if loader._passes > passes + 1:
            raise FeedError(
                "another pass over the training loader began while Lightning was in an epoch, which would lose the "
                "rest of that epoch. To look at batches in a hook, make a second loader with rf.load"
            )
        self._ended = True
        if loader._passes == passes or not loader.epoch_complete:
            self.stopped = trainer.should_stop = True
            if self._one_a_step and self._loop._data_fetcher.length is None:
                # Lightning is fetching ahead, and would take an end here for the epoch's: it would step the epoch's
                # schedulers. This filler is never trained on, since the Trainer stops or fetches once more first.
                yield None
                raise FeedError(_STOPPED)

    def state_dict(self) -> dict[str, Any]:
        if not self._marks:  # the fit failed as it set up its data
            return self.loader.state_dict()
        if self._epoch_is_over():
            start = next_pass_start(self.loader)
            place = {"epoch": self._epoch + 1, "batches": 0, "rows": 0}
        else:
            batches = self._batches_in_weights()
            mark = self._marks[max(taken for taken in self._marks if taken <= batches or not self._one_a_step)]
            start = checkpoint_after(*mark)
            place = {"epoch": self._epoch, "batches": batches, "rows": self._rows_before + rows_in_steps(*mark[1:])}
        return {**start.to_dict(self.loader._spec.identity), "lightning": place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._marks.clear()
        self._rows_before = state.get("lightning", {}).get("rows", 0)

    def go_to_epoch(self, epoch: int) -> None:
        self.load_state_dict(
            replace(self.loader._start, epoch=epoch, position=None).to_dict(self.loader._spec.identity)
        )

    def _epoch_is_over(self) -> bool:
        loop = self._loop
        progress = loop.epoch_loop.batch_progress
        if any(each.stopped for each in batches_in(loop)) or progress.current.processed < progress.current.ready:
            return False
        # Data that ends before limit_train_batches has no batch marked as the last.
        alone = len(loop._combined_loader.flattened) == 1
        ran_out = alone and self._ended and progress.current.processed >= max(self._marks)
        return bool(progress.is_last_batch or ran_out)

    def _batches_in_weights(self) -> int:
        """A checkpoint holds no gradients, so batches that were only accumulated must come again."""
        progress = self._loop.epoch_loop.batch_progress
        done: int = progress.current.processed
        if progress.is_last_batch and done == progress.current.ready:
            return done
        return max(done - done % int(self._loop.trainer.accumulate_grad_batches), min(*self._marks, done))


def batches_in(loop: Any) -> list[TrainingBatches]:
    combined = loop._combined_loader
    return [] if combined is None else [each for each in combined.flattened if isinstance(each, TrainingBatches)]
