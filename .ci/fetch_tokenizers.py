"""Fetches the public tokenizers that the slow tests read into the Hugging Face cache folder that is given."""

import sys

from huggingface_hub import snapshot_download

MODELS = [
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja"]

for model in MODELS:
    try:
        snapshot_download(model, cache_dir=sys.argv[1], allow_patterns=FILES)
    except Exception as error:
        print(f"{model} was not fetched, so its tests will skip: {error}", file=sys.stderr)
