"""Trains a tiny byte-level language model on a packed mixture of JSON Lines and TFRecord.

    torchrun --nproc-per-node=2 examples/train_language_model.py runs/lm --steps 100
    python examples/train_language_model.py runs/lm --steps 200    # resumes on one rank

JSON objects need the key `text`, and Examples the int64 list `tokens`, with values below 256. Without files, it makes
up sentences and sums. It needs torch.
"""

import argparse
import json
import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import raydata_feed as rf

EOS, VOCABULARY = 256, 257
LENGTH, WIDTH, HEADS = 64, 64, 4
STEP_ROWS = 24  # over all ranks, so that a step holds the same rows on any number of them
SAVE_EVERY = 50
IGNORED = -100


def write_sample(folder):
    rng = random.Random(0)
    words = [["The cat", "A fox", "An owl"], ["sees", "follows", "hears"], ["the mouse.", "a frog.", "the wind."]]
    folder.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"text": " ".join(map(rng.choice, words))}) + "\n" for _ in range(3000)]
    (folder / "sentences.jsonl").write_text("".join(lines))
    with rf.TFRecordWriter(folder / "sums.tfrecord") as writer:
        for a, b in np.ndindex(30, 30):
            writer.write({"tokens": list(f"{a}+{b}={a + b}".encode())})


def tokenize(row):
    return {"tokens": np.frombuffer(row["text"].encode(), np.uint8).astype(np.int64)}


def mixture(jsonl, tfrecord):
    """Sources are packed before they are mixed, so the weights count tokens."""
    text = rf.read_jsonl(jsonl, columns=["text"]).map(tokenize).cache()
    tokens = rf.read_tfrecord(tfrecord, {"tokens": rf.VarLen("int64")})
    packed = [source.shuffle(seed=0).pack("tokens", LENGTH, eos=EOS) for source in (text, tokens)]
    return rf.mix(packed, [3, 1], until="all")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, segment_ids, positions):
        """The summed loss. A token sees only earlier ones of its segment, and predicts only the next one in it."""
        same = segment_ids[:, :, None] == segment_ids[:, None, :]
        hidden = ~same.tril().repeat_interleave(HEADS, 0)
        logits = self.head(self.layer(self.token(tokens) + self.position(positions), src_mask=hidden))
        targets = tokens[:, 1:].masked_fill(~predicted(segment_ids), IGNORED)
        return nn.functional.cross_entropy(logits[:, :-1].mT, targets, ignore_index=IGNORED, reduction="sum")


def predicted(segment_ids):
    return (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] > 0)


def train(data, path, steps, ranks, device):
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    position = None
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["adam"])
        position = saved["feed"]
    replicated = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    batches = data.batch(STEP_ROWS // ranks, remainder="drop")
    with rf.load(batches, format="torch", device=device, readers=1, resume=position) as loader:
        for batch in loader.steps(steps):
            loss = replicated(**batch)
            totals = torch.stack([loss.detach(), predicted(batch["segment_ids"]).sum()])
            if ranks > 1:
                dist.all_reduce(totals)
            optimizer.zero_grad()
            # Ranks hold unequal numbers of tokens, and their gradients are averaged. This weighs all tokens alike.
            (loss * ranks / totals[1].clamp(min=1)).backward()
            optimizer.step()
            if loader.rank == 0 and (loader.step % SAVE_EVERY == 0 or loader.step == steps):
                state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "feed": loader.state_dict()}
                torch.save(state, path.with_suffix(".partial"))
                path.with_suffix(".partial").replace(path)
                print(f"step {loader.step}: loss {totals[0] / totals[1]:.4f} on {totals[1]:.0f} tokens", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoint goes; every node must see it")
    parser.add_argument("--jsonl", help="a JSON Lines file, folder or glob")
    parser.add_argument("--tfrecord", help="the same, of TFRecord")
    parser.add_argument("--steps", type=int, default=200, help="the step to end at, counted from the first run")
    options, ranks = parser.parse_args(), int(os.environ.get("WORLD_SIZE", 1))
    if (options.jsonl is None) != (options.tfrecord is None):
        parser.error("--jsonl and --tfrecord go together")
    if STEP_ROWS % ranks:
        parser.error(f"a step's {STEP_ROWS} rows cannot be shared by {ranks} ranks. Change STEP_ROWS")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    options.folder.mkdir(parents=True, exist_ok=True)
    sample = options.folder / "sample"
    if options.jsonl is None and int(os.environ.get("RANK", 0)) == 0:
        write_sample(sample)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        dist.barrier()
    data = mixture(options.jsonl or sample / "sentences.jsonl", options.tfrecord or sample / "sums.tfrecord")
    train(data, options.folder / "checkpoint.pt", options.steps, ranks, device)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
