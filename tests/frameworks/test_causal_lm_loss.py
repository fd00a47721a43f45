"""A real model's loss on packed rows is its loss on the same documents apart."""

import numpy as np
import pytest

import raydata_feed as rf

pytestmark = pytest.mark.slow
LENGTHS = [20, 3, 11, 7, 2, 30, 9, 5]


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    return [
        {"tokens": rng.integers(1, 50, n).tolist(), "loss_mask": (np.arange(n) >= n // 2).tolist()} for n in LENGTHS
    ]


def model_of(transformers, kind, attention="sdpa"):
    transformers.set_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {} if kind == "gpt2" else {"intermediate_size": 32, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.5, bos_token_id=0, eos_token_id=0, **sizes, **more
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def loss_apart(model, rows):
    import torch

    losses = []
    for row in rows:
        ids = torch.tensor(row["tokens"])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[row["loss_mask"][1:]])
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def only_batch(data):
    with rf.load(data, format="torch", epochs=1) as loader:
        [batch] = loader
    return batch


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "mistral"])
def test_packed_and_padded_batches_have_the_documents_loss(transformers, rows, kind, attention):
    model, data = model_of(transformers, kind, attention), rf.from_items(rows)
    expected = loss_apart(model, rows)
    packed = only_batch(data.pack("tokens", 32).causal_lm().batch(8))
    assert len(packed["input_ids"]) == 3
    assert model(**packed).loss.item() == expected
    assert model(**packed | {"use_cache": True}).loss.item() != expected
    for other in (data.pack("tokens", 32).batch(8), data.padded_batch(8)):
        assert model(**only_batch(other.causal_lm(cu_seqlens=True, shift_labels=True))).loss.item() == expected


def test_attention_that_goes_by_cu_seqlens_alone(transformers, rows):
    """Flash attention needs a GPU. This one takes the same arguments from the model, and has no mask either."""
    import torch

    def by_edges(module, query, key, value, attention_mask, cu_seq_lens_q, max_length_q, **options):
        assert attention_mask is None and cu_seq_lens_q.dtype == torch.int32 and max_length_q == max(LENGTHS)
        flat = [
            each.transpose(0, 1).flatten(1, 2).split(cu_seq_lens_q.diff().tolist(), 1) for each in (query, key, value)
        ]
        parts = [
            torch.nn.functional.scaled_dot_product_attention(*part, is_causal=True) for part in zip(*flat, strict=True)
        ]
        return torch.cat(parts, 1).transpose(0, 1).unflatten(0, (len(query), -1)), None

    transformers.AttentionInterface.register("by_edges", by_edges)
    batch = only_batch(rf.from_items(rows).pack("tokens", 32).causal_lm().batch(8))
    loss = model_of(transformers, "llama", "by_edges")(**batch).loss.item()
    assert loss == loss_apart(model_of(transformers, "llama"), rows)


@pytest.mark.parametrize("batched", [False, True])
def test_trainer_keeps_segments_apart(transformers, rows, tmp_path, batched):
    pytest.importorskip("accelerate")
    from raydata_feed.integrations.transformers import Trainer

    model, data, seen = model_of(transformers, "llama"), rf.from_items(rows).pack("tokens", 32).causal_lm(), set()
    expected = loss_apart(model, rows)
    model.register_forward_pre_hook(lambda _, args, inputs: seen.update(inputs), with_kwargs=True)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", use_cache=True)
    trainer = Trainer(model, arguments, train_dataset=data.batch(8) if batched else data)
    assert trainer.train().training_loss == expected
    assert {"cu_seq_lens_q", "max_length_k"} <= seen and "attention_mask" not in seen
