"""Compares with transformers, on public tokenizers and on the chat templates that TRL collects.

TOKENIZER_CACHE names the folder that .ci/fetch_tokenizers.py has filled.
"""

import datetime
import importlib.util
import os
import re
from pathlib import Path

import pytest
from small_tokenizers import odd_texts, trained

import raydata_feed as rf

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = "cohere2 deepseekv3 gemma3 glm4moe gptoss llama3_1 llama3_2 mistral_nemo phi3 qwen2_5 qwen3 qwen3_6"
TAG = re.compile(r"<[|\uff5c][^<>\s]*[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


def folder(model):
    cache = os.environ.get("TOKENIZER_CACHE")
    found = cache and list(Path(cache).glob(f"models--{model.replace('/', '--')}/snapshots/*/tokenizer.json"))
    return found[0].parent if found else pytest.skip(f"TOKENIZER_CACHE lacks {model}")


def weather(city: str):
    """Tells the QUESTION weather.

    Args:
        city: The QUESTION city.
    """


def chats(with_tools):
    def chat(*contents):
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]

    if with_tools:
        call = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "ANSWER"}}}
        result = {"role": "tool", "name": "weather", "tool_call_id": "123456789", "content": "QUESTION"}
        used = [{"role": "assistant", "content": "", "tool_calls": [call]}, result]
        return [[*chat("QUESTION"), *used, *chat("", "ANSWER", "QUESTION", "ANSWER")[1:]]]
    reasoned = chat("QUESTION", "ANSWER", "QUESTION", "ANSWER")
    reasoned[1::2] = [message | {"reasoning": "so"} for message in reasoned[1::2]]
    return [
        [{"role": "system", "content": "QUESTION"}, *chat("QUESTION caf\u00e9 ", "ANSWER \U0001f600\n")],
        chat("QUESTION", "<think>\nso\n</think>\n\nANSWER", "QUESTION", "<think>\nso\n</think>\n\nANSWER", "QUESTION"),
        reasoned,
    ]


def check_chats(given, reference, tools):
    samples = chats(bool(tools))
    data = rf.from_items([{"messages": each} for each in samples])
    rows = data.tokenize_chat("messages", given, tools=tools, date=datetime.date.today())  # the reference's day
    for messages, row in zip(samples, rows, strict=True):
        tagged = "endgeneration" in reference.chat_template
        expected = reference.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=tagged)
        assert row["tokens"].tolist() == expected["input_ids"]
        assert not tagged or row["loss_mask"].tolist() == expected["assistant_masks"]
        learnt, rest = (reference.decode(row["tokens"][row["loss_mask"] == wanted]) for wanted in (True, False))
        assert "QUESTION" not in learnt and "ANSWER" not in rest and "ANSWER" in learnt
        # Every answer is ended by a special token, but for GLM's last: its turns end with the next one's first token.
        special = "|".join(map(re.escape, map(str, reference.added_tokens_decoder.values())))
        assert all(re.search(special, after) for after in learnt.split("ANSWER")[1:-1])


@pytest.mark.parametrize(
    "model",
    ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased", "FacebookAI/roberta-base", SMOL],
)
def test_ids_equal_those_of_transformers(model):
    path, transformers = folder(model), pytest.importorskip("transformers")
    reference = transformers.AutoTokenizer.from_pretrained(path)
    texts = [*odd_texts(500), "A long text. " * 500]
    spelt = " ".join(reference.all_special_tokens)
    *rows, last = rf.from_items([{"text": text} for text in [*texts, spelt]]).tokenize("text", path)
    assert [row["tokens"].tolist() for row in rows] == reference(texts)["input_ids"]
    unknown = {reference.unk_token_id} if "t5" in model else set()  # it has no "<"
    special = set(reference.all_special_ids) - unknown
    assert [id for id in last["tokens"] if id in special] == reference("")["input_ids"]


def test_a_public_models_chats():
    path, transformers = folder(SMOL), pytest.importorskip("transformers")
    check_chats(path, transformers.AutoTokenizer.from_pretrained(path), None)


@pytest.mark.parametrize("name", [*TEMPLATES.split(), "qwen3_training", "gptoss_training"])
def test_real_templates(name):
    transformers, trl = pytest.importorskip("transformers"), importlib.util.find_spec("trl")
    if trl is None:
        pytest.skip("trl is not installed")
    from tokenizers import decoders

    source = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    backend = trained()
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(TAG.findall(source))))
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token="<s>", eos_token="</s>"
    )
    check_chats(reference, reference, None)
    if name.startswith(("glm", "gptoss", "llama", "mistral", "qwen")):
        check_chats(reference, reference, [weather])
