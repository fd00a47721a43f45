"""Fine-tunes a chat model with Hugging Face's Trainer, with a loss on the assistant's turns alone.

    python examples/fine_tune_chat.py runs/chat
    torchrun --nproc-per-node=2 examples/fine_tune_chat.py runs/chat --chats 'chats/*.jsonl' --length 2048

JSON objects need the key `messages`, and may have `tools`. Without files, it makes up questions about sums. A second
run goes on from the folder's last checkpoint. It needs the extras `text` and `transformers`.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import raydata_feed as rf
from raydata_feed.integrations.transformers import Trainer


def sample():
    def chat(a, b):
        return [{"role": "user", "content": f"What is {a} + {b}?"}, {"role": "assistant", "content": f"It is {a + b}."}]

    return rf.from_items([{"messages": chat(a, b)} for a in range(20) for b in range(20)])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--chats", help="a JSON Lines file, folder or glob")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--length", type=int, default=256, help="the tokens in a row; a longer chat is an error")
    parser.add_argument("--steps", type=int, default=20, help="the step to end at, counted from the first run")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = rf.read_jsonl(options.chats) if options.chats else sample()
    train, held_out = chats.tokenize_chat("messages", tokenizer).split([0.95, 0.05], seed=0)

    def packed(part):
        return part.pack("tokens", options.length, too_long="raise").causal_lm()

    args = TrainingArguments(
        options.folder, max_steps=options.steps, per_device_train_batch_size=2, logging_steps=5, save_steps=10
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    trainer = Trainer(model, args, train_dataset=packed(train.shuffle(seed=0)), eval_dataset=packed(held_out))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f} at step {trainer.state.global_step}")
    return trainer


if __name__ == "__main__":
    main()
