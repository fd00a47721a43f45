"""Trains a small Llama from scratch on a packed mixture of JSON Lines sources.

    torchrun --nproc-per-node=2 examples/train_language_model.py runs/lm --steps 100
    python examples/train_language_model.py runs/lm --steps 200 --weights 1 1    # resumes on one rank, with new weights

JSON objects need the key `text`. Without files, it makes up sentences and sums. It needs the extras `text` and `torch`.
"""

import argparse
import json
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import raydata_feed as rf

LENGTH = 64
STEP_ROWS = 24  # over all ranks, so that a step holds the same rows on any number of them
SAVE_EVERY = 50


def write_sample(paths):
    rng = random.Random(0)
    words = [["The cat", "A fox", "An owl"], ["sees", "follows", "hears"], ["the mouse.", "a frog.", "the wind."]]
    sentences = [" ".join(map(rng.choice, words)) for _ in range(3000)]
    sums = [f"{a}+{b}={a + b}" for a in range(30) for b in range(30)]
    for path, texts in zip(paths, [sentences, sums], strict=True):
        if not path.exists():  # a file that is written again would be tokenized again
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def mixture(paths, weights, tokenizer, cache):
    """Sources are packed before they are mixed, so the weights count tokens."""
    sources = {}
    for path in paths:
        tokens = rf.read_jsonl(path, columns=["text"]).tokenize("text", tokenizer).cache(name="tokens", folder=cache)
        sources[str(path)] = tokens.shuffle(seed=0).pack("tokens", LENGTH, eos=tokenizer.eos_token_id)
    return rf.mix(sources, dict(zip(sources, weights, strict=True)), until="all").causal_lm()


def small_llama(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))


def train(model, data, path, steps, ranks, device):
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.003)
    position = None
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["adam"])
        position = saved["feed"]
    replicated = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    batches = data.batch(STEP_ROWS // ranks, remainder="drop")
    with rf.load(batches, format="torch", device=device, resume=position, allow_changes=True) as loader:
        for batch in loader.steps(steps):
            tokens = (batch["labels"] != -100).sum()
            if ranks > 1:
                dist.all_reduce(tokens)
            # Ranks hold unequal numbers of tokens, and their gradients are averaged. This weighs all tokens alike.
            loss = replicated(**batch, num_items_in_batch=tokens.clamp(min=1)).loss * ranks
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.rank == 0 and (loader.step % SAVE_EVERY == 0 or loader.step == steps):
                state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "feed": loader.state_dict()}
                torch.save(state, path.with_suffix(".partial"))
                path.with_suffix(".partial").replace(path)
                print(f"step {loader.step}: loss {loss.item():.4f} on rank 0", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoint and the tokens go; every node must see it")
    parser.add_argument("--sources", nargs="+", help="a JSON Lines file, folder or glob for each source")
    parser.add_argument("--weights", nargs="+", type=float, help="one for each source")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=200, help="the step to end at, counted from the first run")
    options, ranks = parser.parse_args(), int(os.environ.get("WORLD_SIZE", 1))
    paths = options.sources or [options.folder / "sentences.jsonl", options.folder / "sums.jsonl"]
    weights = options.weights or ([1] * len(paths) if options.sources else [3, 1])
    if len(weights) != len(set(paths)):
        parser.error(f"there are {len(set(paths))} sources and {len(weights)} weights")
    if STEP_ROWS % ranks:
        parser.error(f"a step's {STEP_ROWS} rows cannot be shared by {ranks} ranks. Change STEP_ROWS")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.sources is None and int(os.environ.get("RANK", 0)) == 0:
        write_sample(paths)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        dist.barrier()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    data = mixture(paths, weights, tokenizer, options.folder / "cache")
    train(small_llama(tokenizer), data, options.folder / "checkpoint.pt", options.steps, ranks, device)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
