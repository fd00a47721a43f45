"""What `causal_lm` does to whole batches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.errors import FeedError
from raydata_feed.stages.order import Batch
from raydata_feed.stages.padding import Padding
from raydata_feed.stages.text.causal_lm import MADE, NO_LOSS

FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # as Hugging Face models name them
_LABELS = ("labels", "shift_labels")


@dataclass(frozen=True)
class ModelBatches:
    """Pads the columns of `CausalLM`, and adds what a model needs once a batch. It runs in a loader, ahead of time."""

    column: str  # the tokens' name before the stage, by which a `padded_batch` written ahead of it knows them
    cu_seqlens: bool | None

    def padded(self, batch: Batch, schema: pa.Schema) -> Batch:
        """The batching, with the tokens' padding for `input_ids`, and no loss in the labels' padding."""
        made, asked = [name for name in MADE if name in schema.names], batch.padding or Padding()
        if not (batch.padding or any(pa.types.is_large_list(schema.field(name).type) for name in made)):
            return batch
        tokens = ("input_ids", self.column, *MADE)
        shape = next((asked.shapes[name] for name in tokens if name in asked.shapes), None)
        pad = next((value for name in tokens[:2] if (value := asked.value_of(name)) is not None), 0)
        if not isinstance(pad, int | np.integer) or pad < 0:
            raise FeedError(f"the padding value is {pad!r}, but causal_lm pads input_ids with a token's id, such as 0")
        values = {"input_ids": pad, "position_ids": 0, **dict.fromkeys(_LABELS, NO_LOSS)}
        return replace(batch, padding=asked.changed(schema.names, dict.fromkeys(made, shape), values))

    def completed(self, batch: dict[str, Any], for_torch: bool) -> dict[str, Any]:
        if "position_ids" not in batch:  # a later stage has made something else of the rows
            return batch
        positions = batch["position_ids"]
        lengths = {name: batch.pop(f"{name}_length", None) for name in MADE}["position_ids"]
        if (valid := batch.pop("_valid", None)) is not None:  # the rows that fill a last batch are repeats
            batch |= {name: np.where(valid[:, None], batch[name], NO_LOSS) for name in _LABELS if name in batch}
        places = np.arange(positions.shape[1]) if lengths is not None else None
        if places is not None:  # they count on through padding, so that the model can use plain causal attention
            np.copyto(positions, places, where=places >= lengths[:, None])
        # With flash attention, Hugging Face models look for segments in position_ids only if the batch has one row.
        if self.cu_seqlens or (self.cu_seqlens is None and for_torch):
            opens = positions == 0 if places is None else (positions == 0) | (places == lengths[:, None])
            edges = np.append(np.flatnonzero(opens), positions.size).astype(np.int32)
            longest = int(np.diff(edges).max(initial=0))
            batch |= dict(zip(FLASH, (edges, edges.copy(), longest, longest), strict=True))
            if self.cu_seqlens:
                batch["cu_seqlens"] = edges.copy()
        # With other attention they find them there only when they have no cache, and by default they make one.
        batch["use_cache"] = False
        return batch
