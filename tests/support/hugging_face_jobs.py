"""Jobs for Hugging Face's Trainer and Accelerate: `FOLDER JOB...` writes each job's findings for each rank."""

import json
import sys
import time
from pathlib import Path

import accelerate
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from hugging_face_data import ROWS, filtered, numbers, sentence, sentences
from torch.utils.data import DataLoader

import raydata_feed as rf
from raydata_feed.integrations.accelerate import load
from raydata_feed.integrations.transformers import FeedMixin, Trainer

ONE_READER = {"readers": 1}  # on two ranks, starting readers takes most of the time


def collate(rows):
    assert all(set(row) == {"input_ids", "labels"} for row in rows)
    torch.rand(1)  # as a collator that masks tokens does
    return {
        name: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, padding)
        for name, padding in [("input_ids", 0), ("labels", -100)]
    }


def padded(data, size):
    return data.cast(input_ids="int64", labels="int64").padded_batch(size, padding_values={"labels": -100})


def model(dropout=0.0):
    """A language model that notes the rows that it trains on."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    made = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, attention_dropout=dropout, **sizes))
    made.seen = []

    def note(module, args):
        if module.training:
            made.seen.append(args[0][:, 0].tolist())

    made.model.embed_tokens.register_forward_pre_hook(note)
    return made


def settings(name, size, **changes):
    return {
        "output_dir": str(FOLDER / f"{name}{WORLD}"),
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.1,
        "optim": "sgd",
        "save_strategy": "no",
    } | changes


def trainer(name, data=None, size=None, *, dropout=0.0, kind=Trainer, extra=None, **changes):
    args = transformers.TrainingArguments(**settings(name, size or 4 // WORLD, **changes))
    options = {"data_collator": collate} | ({"feed_options": ONE_READER} if kind is Trainer else {})
    return kind(model(dropout), args, train_dataset=data, **options | (extra or {}))


def weights(module):
    return torch.cat([each.flatten() for each in module.parameters()]).tolist()


def train(name, data, resume=None, **options):
    made = trainer(name, data, **options)
    made.train(resume_from_checkpoint=resume and str(FOLDER / resume))
    made.accelerator.wait_for_everyone()
    closed = error_of(made.callback_handler.train_dataloader.loader.stats)
    state = made.state
    found = {"seen": made.model.seen, "updates": state.global_step, "epoch": state.epoch, "closed": closed}
    return found | {"weights": weights(made.model), "rate": made.lr_scheduler.get_last_lr()[0]}


def error_of(call):
    try:
        call()
    except (rf.FeedError, ValueError, TypeError, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"


SAVING = {"save_strategy": "steps", "save_steps": 1}


def resumed(name, data, saves, **options):
    found = {"unbroken": train(name, data, dropout=0.5, **SAVING | options)}
    return found | {
        str(save): train("again", data, f"{name}{WORLD}/checkpoint-{save}", dropout=0.5, **options) for save in saves
    }


def known():
    return resumed("known", sentences(), [4, 6] if WORLD > 1 else [1, 4, 6, 8])


def unknown():
    return resumed("unknown", filtered(), [3] if WORLD > 1 else [3, 4, 5, 10], max_steps=10)


def counted():
    return resumed("counted", filtered(), [2, 4])


def batched():
    return resumed("batched", padded(sentences(), 4), [2], size=9, extra={"data_collator": None})


def added_files():
    """By whether the rows are known without reading, what is seen before and after a file is added."""
    found, extra = {}, {"feed_options": {**ONE_READER, "allow_changes": True}}
    for known in (True, False):
        folder = FOLDER / f"files-{known}"
        folder.mkdir()

        def data(name, ids, folder=folder, known=known):
            pq.write_table(pa.table({"id": ids}), folder / f"{name}.parquet")
            rows = rf.read_parquet(folder).map(sentence)
            return rows if known else rows.filter(lambda row: True)

        train(f"old{known}", data("b", range(20)), **SAVING)
        grown = data("a", range(20, 36))
        found[known] = [
            train(f"new{known}", grown, f"old{known}1/checkpoint-1", extra=extra, **SAVING),
            train("again", grown, f"new{known}1/checkpoint-2"),
        ]
    first, second = (rf.mix([sentences(), sentences(5)], [weight, 1], until="all") for weight in (4, 3))
    train("mixed", first, num_train_epochs=0.3, **SAVING)
    return found | {"mixture": error_of(lambda: train("again", second, "mixed1/checkpoint-1", extra=extra))}


def wait_for(job, ranks):
    """The launches on one rank and on two run at once, and each resumes what the other has saved."""
    while not (FOLDER / f"{job}{ranks}.ended").exists():
        time.sleep(0.1)


def other_layout():
    wait_for("known", 2)
    return {
        "same step": train("again", sentences(), "known2/checkpoint-2"),
        "smaller step": train("again", sentences(), "known2/checkpoint-2", size=3),
        "nothing left": train("again", sentences(), "known2/checkpoint-3", size=5, dataloader_drop_last=True),
        "restart": train("again", sentences(), "known2/checkpoint-6", ignore_data_skip=True),
    }


def from_one_rank():
    wait_for("counted", 1)
    return train("again", filtered(), "counted1/checkpoint-2")


def single_rows():
    """On two ranks, the last step has no row for one of them."""
    return train("single", sentences(5), size=2 // WORLD, num_train_epochs=1)


def own_counts():
    """That rank counts no label of its own to divide its loss by."""
    return train("single", sentences(5), size=1, num_train_epochs=1, average_tokens_across_devices=False)


def after_step(step, act):
    class Acting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **others):
            if state.global_step == step:
                act(control, train_dataloader)

    return Acting()


def saved_by_hand():
    """The state that is saved after training must not hold the position of the last checkpoint."""
    save = after_step(1, lambda control, _: setattr(control, "should_save", True))
    made = trainer("by hand", sentences(), max_steps=3, extra={"callbacks": [save]})
    made.train()
    made.save_model()
    made.save_state()
    return made.model.seen + train("again", sentences(), "by hand1")["seen"]


def stopped():
    stop = after_step(2, lambda _, inputs: inputs.loader.request_stop())
    first = train("stopped", sentences(), extra={"callbacks": [stop]}, save_strategy="epoch")
    second = train("again", sentences(), "stopped1/checkpoint-2")
    return second | {"seen": first["seen"] + second["seen"]}


def open_ended():
    """An epoch of unknown length ends at once, however far off max_steps is."""
    stop = after_step(5, lambda control, _: setattr(control, "should_training_stop", True))
    return train("again", filtered(), max_steps=10**12, extra={"callbacks": [stop]})["seen"]


def interrupted():
    class SaveEarly(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **others):
            if state.global_step == 2:
                made._save_checkpoint(made.model, trial=None)  # what enable_jit_checkpoint does on SIGTERM
                raise ZeroDivisionError

    made = trainer("interrupted", sentences(), extra={"callbacks": [SaveEarly()]})
    error, closed = error_of(made.train), error_of(made.callback_handler.train_dataloader.loader.stats)
    return {"error": error, "closed": closed, "resumed": train("again", sentences(), "interrupted1/checkpoint-2")}


def first_tokens(prediction):
    return {"rows": prediction.label_ids[:, 0].tolist(), "losses": len(prediction.losses)}


def evaluated():
    datasets = {"uneven": sentences(11), "one row": padded(sentences(1), 2)}
    extra = {"eval_dataset": datasets, "compute_metrics": first_tokens}
    made = trainer("evaluated", extra=extra, include_for_metrics=["loss"])
    found = made.evaluate()
    with torch.no_grad():
        for name, rows in [("uneven", 11), ("one row", 1)]:
            inputs = collate(
                [{k: sentence({"id": i})[k].tolist() for k in ("input_ids", "labels")} for i in range(rows)]
            )
            found[f"whole {name}"] = made.model(**inputs).loss.item()
    return found


def replicated():
    """Two processes that hold one model between them."""
    extra = {"feed_options": {"replicas": WORLD, **ONE_READER}}
    made = trainer("replicated", sentences(), 4, extra=extra, num_train_epochs=1)
    made.train()
    output = made.predict(filtered())
    return {"seen": made.model.seen, "rows": output.label_ids[:, 0].tolist(), "logits": len(output.predictions)}


def evaluated_in_training():
    rows = []

    def metrics(prediction, compute_result):
        rows.extend(prediction.label_ids[:, 0].tolist())
        return {"rows": len(rows)} if compute_result else {}

    extra = {"eval_dataset": sentences(11), "compute_metrics": metrics}
    made = trainer("both", sentences(), extra=extra, eval_strategy="steps", eval_steps=4, batch_eval_metrics=True)
    made.train()
    return {"seen": made.model.seen, "rows": [log["eval_rows"] for log in made.state.log_history if "eval_rows" in log]}


def refused():
    accelerator, stock = accelerate.Accelerator(cpu=True), {"kind": transformers.Trainer, "max_steps": 2}
    with rf.load(numbers().batch(4 // WORLD), format="torch", **ONE_READER) as loader:
        return {
            "loader": error_of(lambda: trainer("refused", loader, **stock).train()),
            "dataset": error_of(lambda: trainer("refused", sentences(), **stock).train()),
            "batched": error_of(lambda: trainer("refused", padded(sentences(), 2), **stock).train()),
            "evaluation": error_of(lambda: trainer("refused", **stock).evaluate(sentences())),
            "prepared": error_of(lambda: list(accelerator.prepare(DataLoader(loader, batch_size=None)))),
            "adapter": error_of(lambda: trainer("refused", loader)),
            "plain": [batch["id"].tolist() for batch in DataLoader(loader, batch_size=None)],
        }


def misused():
    listed = [{"input_ids": [1, 2], "labels": [1, 2]}] * 4
    trainer("listed", listed, max_steps=1, **SAVING).train()
    varying = sentences().random_map(lambda row, rng: row).filter(lambda row: True)
    wider = sentences(ROWS + 3).filter(lambda row: True)
    bare = {"extra": {"data_collator": None}}
    peek = after_step(1, lambda _, inputs: next(iter(inputs)))
    return {
        "peek": error_of(lambda: train("again", sentences(), extra={"callbacks": [peek]})),
        "no position": error_of(lambda: train("again", sentences(), "listed1/checkpoint-1")),
        "other data": error_of(lambda: train("again", sentences(12), "known1/checkpoint-1")),
        "wider filter": error_of(lambda: train("again", wider, "counted1/checkpoint-4")),
        "varying": error_of(lambda: train("again", varying)),
        "empty": error_of(lambda: train("again", sentences(3), dataloader_drop_last=True)),
        "pad": error_of(lambda: train("again", sentences().batch(4, remainder="pad"), **bare)),
        "collator": error_of(lambda: train("again", sentences().batch(4))),
        "option": error_of(lambda: train("again", sentences(), extra={"feed_options": {"epochs": 1}})),
    }


def fine_tuned():
    import tokenizers
    import trl

    class SFTTrainer(FeedMixin, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(40)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="39", pad_token="38")

    def made(name, skip=True, **changes):
        options = settings(name, 4 // WORLD, bf16=False, activation_checkpointing=False, **changes)
        args = trl.SFTConfig(dataset_kwargs={"skip_prepare_dataset": skip}, **options)
        return SFTTrainer(model(), args, train_dataset=sentences(), processing_class=tokenizer, feed_options=ONE_READER)

    unbroken, again = made("sft", **SAVING), made("again")
    unbroken.train()
    again.train(resume_from_checkpoint=str(FOLDER / f"sft{WORLD}/checkpoint-3"))
    losses = [each.evaluate(sentences(11))["eval_loss"] for each in (unbroken, again)]
    unprepared = error_of(lambda: made("again", skip=False))
    return {"seen": unbroken.model.seen, "resumed": again.model.seen, "losses": losses, "unprepared": unprepared}


def accelerate_loop(saves=(), resume=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    line = torch.nn.Linear(1, 1)
    line, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), 1e-4))
    seen, updates = [], []
    with load(accelerator, numbers().batch(4 // WORLD), epochs=2, **ONE_READER) as batches:
        accelerator.register_for_checkpointing(batches)
        if resume:
            accelerator.load_state(FOLDER / resume)
        for _ in batches.epochs():
            for batch in batches:
                with accelerator.accumulate(line):
                    accelerator.backward(line(batch["id"][:, None].float()).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                seen.append(batch["id"].tolist())
                if accelerator.sync_gradients:
                    updates.append(batches.loader.step)
                if batches.loader.step in saves:
                    accelerator.save_state(FOLDER / f"accelerated{WORLD}-{batches.loader.step}")
    accelerator.wait_for_everyone()
    return {"seen": seen, "updates": updates, "weights": weights(line)}


def accelerated():
    found = {"unbroken": accelerate_loop(saves=[4, 7, 14])}
    for step in (4, 7) if WORLD > 1 else (4, 7, 14):
        found[str(step)] = accelerate_loop(resume=f"accelerated{WORLD}-{step}")
    if WORLD == 1:
        wait_for("accelerated", 2)
        found["from two ranks"] = accelerate_loop(resume="accelerated2-4")
    return found


def gathered():
    accelerator, found = accelerate.Accelerator(cpu=True), {}
    for name, remainder, replicas in [("keep", "keep", 1), ("pad", "pad", 1), ("replicas", "keep", WORLD)]:
        rows = found[name] = {"tensors": [], "objects": []}
        data = numbers(11).batch(4 // WORLD, remainder=remainder)
        with load(accelerator, data, replicas=replicas, **ONE_READER) as batches:
            for batch in batches:
                rows["tensors"] += accelerator.gather_for_metrics({"id": batch["id"]})["id"].tolist()
                rows["objects"] += accelerator.gather_for_metrics(batch["id"].tolist())
    return found | {"afterwards": accelerator.gather_for_metrics(torch.ones(1)).tolist()}


if __name__ == "__main__":
    FOLDER, state = Path(sys.argv[1]), accelerate.PartialState(cpu=True)
    WORLD = state.num_processes
    transformers.logging.disable_progress_bar()
    findings = {}
    try:
        for job in sys.argv[2:]:
            started = time.monotonic()
            findings[job] = globals()[job]()
            (FOLDER / f"{job}{WORLD}.ended").touch()
            print(f"{job} took {time.monotonic() - started:.1f} s", flush=True)  # shown if a later job fails
    finally:
        for job in sys.argv[2:]:  # after a failure, the other launch must not wait
            (FOLDER / f"{job}{WORLD}.ended").touch()
    (FOLDER / f"{WORLD}-{state.process_index}.json").write_text(json.dumps(findings))
