"""The language model examples, run as their docstrings say, on a small tokenizer and model in a folder."""

import runpy

import pytest
from launching import EXAMPLES, torchrun
from small_tokenizers import trained

pytestmark = pytest.mark.slow
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def tokenizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=trained(), eos_token="</s>", chat_template=TEMPLATE)
    made.save_pretrained(tmp_path / "model")
    return transformers.AutoTokenizer.from_pretrained(tmp_path / "model")


def test_two_ranks_then_one_train_like_one_unbroken_run(tmp_path, tokenizer):
    torch = pytest.importorskip("torch")
    path, cpu = EXAMPLES / "train_language_model.py", torch.device("cpu")
    example = runpy.run_path(str(path))
    output = torchrun(path, tmp_path, "--steps=20", f"--tokenizer={tmp_path / 'model'}", CUDA_VISIBLE_DEVICES="")
    assert "step 20: " in output

    def run(name, weights, steps):
        files = [tmp_path / "sentences.jsonl", tmp_path / "sums.jsonl"]
        model, data = (
            example["small_llama"](tokenizer),
            example["mixture"](files, weights, tokenizer, tmp_path / "cache"),
        )
        example["train"](model, data, tmp_path / name, steps, 1, cpu)
        inputs = {key: torch.from_numpy(column) for key, column in data.head(1)[0].items() if key != "use_cache"}
        loss = model(**{key: column[None] for key, column in inputs.items()}, use_cache=False).loss.item()
        return torch.load(tmp_path / name)["feed"], loss

    (resumed, loss), (unbroken, expected) = run("checkpoint.pt", [3, 1], 30), run("unbroken.pt", [3, 1], 30)
    assert resumed == unbroken
    assert loss == pytest.approx(expected, rel=1e-3)
    assert loss < 3  # chance is 5.8
    assert run("checkpoint.pt", [1, 1], 35)[0]["step"] == 35


def test_fine_tuning_on_chats_learns_and_resumes(tmp_path, tokenizer):
    runpy.run_path(str(EXAMPLES / "train_language_model.py"))["small_llama"](tokenizer).save_pretrained(
        tmp_path / "model"
    )
    main = runpy.run_path(str(EXAMPLES / "fine_tune_chat.py"))["main"]
    arguments = [str(tmp_path / "run"), f"--model={tmp_path / 'model'}"]
    first, second = main([*arguments, "--steps=10"]), main([*arguments, "--steps=30"])
    assert second.state.log_history[0] == first.state.log_history[0]
    assert second.state.global_step == 30
    assert second.state.log_history[-1]["eval_loss"] < first.state.log_history[-1]["eval_loss"]
