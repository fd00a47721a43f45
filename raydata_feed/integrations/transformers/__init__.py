"""Hugging Face's Trainer, with datasets as `train_dataset` and `eval_dataset`."""

from raydata_feed.integrations.transformers.trainer import FeedMixin, Trainer

__all__ = ["FeedMixin", "Trainer"]
