"""What the parts of the mixin share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from raydata_feed.api.dataset import Dataset
from raydata_feed.loader.loader import Loader

if TYPE_CHECKING:
    from transformers import Trainer as _Next
else:
    _Next = object


class Base(_Next):  # type: ignore[misc]
    feed_options: Mapping[str, Any]

    @staticmethod
    def _is_fed(dataset: object) -> bool:
        """Any other kind of dataset is left to the next class."""
        if isinstance(dataset, Loader):
            raise TypeError(
                "Trainer takes the dataset, not its loader. Leave out rf.load, and pass its options as feed_options="
            )
        return isinstance(dataset, Dataset)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an instance an attribute for a while."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
