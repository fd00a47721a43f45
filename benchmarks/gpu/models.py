"""The two models that are fed. Each function returns a whole training step, which never waits for the device."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.clicks import CATEGORIES, FLOATS
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.sides import Batch

Step = Callable[[Batch], None]
CLASSES = 1000
BUCKETS, DIMENSIONS = 10_000, 16  # of each category's embedding


def click_model(settings: Settings) -> Step:
    """Embeddings and three layers. It joins the columns itself unless `stack` has."""
    buckets = settings.scaled(BUCKETS, 2)
    embedding = nn.Embedding(len(CATEGORIES) * buckets, DIMENSIONS)
    inputs = len(FLOATS) + len(CATEGORIES) * DIMENSIONS
    layers = nn.Sequential(nn.Linear(inputs, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1))
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, layers]).to(settings.device).parameters())
    starts = buckets * torch.arange(len(CATEGORIES), device=settings.device)

    def step(batch: Batch) -> None:
        if "dense" in batch:
            dense, sparse = batch["dense"], batch["sparse"]
        else:
            dense, sparse = (torch.stack([batch[name] for name in names], 1) for names in (FLOATS, CATEGORIES))
        logits = layers(torch.cat([dense, embedding(sparse % buckets + starts).flatten(1)], 1))
        _learn(optimizer, nn.functional.binary_cross_entropy_with_logits(logits[:, 0], (batch["id"] % 2).float()))

    return step


def resnet18(settings: Settings) -> Step:
    """In bfloat16 and channels last, as is fastest on recent GPUs."""
    torch.backends.cudnn.benchmark = True
    width = settings.scaled(64, 2)
    layers = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stride in 1, 1, 2, 1, 2, 1, 2, 1:
        layers.append(_Block(width, stride))
        width *= stride
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))
    model.to(settings.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(batch: Batch) -> None:
        with torch.autocast(settings.device, torch.bfloat16):
            logits = model(batch["image"].to(torch.bfloat16, memory_format=torch.channels_last))
            loss = nn.functional.cross_entropy(logits, batch["label"].flatten().long() % CLASSES)
        _learn(optimizer, loss)

    return step


class _Block(nn.Module):
    """A residual block. With a stride of 2, it doubles the channels."""

    def __init__(self, width: int, stride: int):
        super().__init__()
        wider = width * stride
        first, second = _convolution(width, wider, 3, stride), _convolution(wider, wider, 3, 1)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(width, wider, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (self.body(features) + self.shortcut(features)).relu_()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def _learn(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
