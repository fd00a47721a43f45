"""Trainer, SFTTrainer and Accelerate on one and two ranks: the rows that the model saw, beside a plain loop's.

Each number of ranks has one launch, which runs its jobs from hugging_face_jobs.py.
"""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from feeding import order, run
from hugging_face_data import filtered, numbers, sentences
from launching import run_python, torchrun
from places import SUPPORT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(480),
    pytest.mark.skipif(not (find_spec("transformers") and find_spec("accelerate")), reason="needs transformers"),
]
on_both = pytest.mark.parametrize("ranks", [1, 2])

JOBS = ["known", "unknown", "single_rows", "evaluated", "replicated", "refused", "accelerated", "gathered"]
JOBS += ["fine_tuned"] if find_spec("trl") else []
ONE_RANK = ["counted", "batched", "interrupted", "saved_by_hand", "stopped", "open_ended", "evaluated_in_training"]
ONE_RANK += ["added_files"]
STEPS_AFTER = [0, 2, 4, 6, 7, 9, 11, 13, 14, 16, 18]  # by the updates made: an epoch has 7 steps, in 4 updates


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By the number of ranks, each rank's findings."""
    folder, script = tmp_path_factory.mktemp("hugging_face"), SUPPORT / "hugging_face_jobs.py"
    options = {"timeout": 400, "HF_HUB_OFFLINE": "1"}
    with ThreadPoolExecutor() as pool:
        two = pool.submit(torchrun, script, folder, *JOBS, "own_counts", "from_one_rank", **options)
        try:
            print(run_python(script, folder, *ONE_RANK, *JOBS, "other_layout", "misused", **options))
        finally:
            print(two.result())
    return {n: [json.loads((folder / f"{n}-{rank}.json").read_text()) for rank in range(n)] for n in (1, 2)}


def numbered(data):
    return data.map(lambda row: {"id": row["input_ids"][0]})


def plain(data, ranks=1, step_rows=4, epochs=2, **options):
    """For each rank, the rows of each step of a plain loop."""
    steps = run(numbered(data).batch(step_rows // ranks, **options), trainers=ranks, epochs=epochs)
    return [[values[rank] for _, values, _ in steps] for rank in range(ranks)]


def flat(steps):
    return [row for step in steps for row in step]


@pytest.mark.parametrize(
    ("job", "ranks", "data", "updates"),
    [
        ("known", 1, sentences, 8),
        ("known", 2, sentences, 8),
        ("unknown", 1, filtered, 10),
        ("unknown", 2, filtered, 10),
        ("counted", 1, filtered, 8),
        ("batched", 1, sentences, 8),
    ],
)
def test_trainer_sees_a_plain_loops_rows_and_resumes_to_the_same_weights(found, job, ranks, data, updates):
    for jobs, steps in zip(found[ranks], plain(data(), ranks, epochs=3), strict=True):
        unbroken = jobs[job]["unbroken"]
        assert unbroken["updates"] == updates and unbroken["rate"] == 0
        assert "closed" in unbroken["closed"]
        assert len(jobs[job]) > 1
        for name, result in jobs[job].items():
            first = 0 if name == "unbroken" else STEPS_AFTER[int(name)]
            assert result == unbroken | {"seen": steps[first : STEPS_AFTER[updates]]}, name


def test_a_checkpoint_of_two_ranks_resumes_on_one_with_any_batch_size(found):
    results, [steps] = found[1][0]["other_layout"], plain(sentences())
    assert results["same step"]["seen"] == steps[4:]
    assert flat(results["smaller step"]["seen"]) == flat(steps[4:])
    assert max(map(len, results["smaller step"]["seen"])) == 3
    assert results["nothing left"]["seen"] == plain(sentences(), step_rows=5, remainder="drop")[0][5:]
    assert results["restart"]["seen"] == steps[7:]
    assert {(each["epoch"], each["rate"]) for each in results.values()} == {(2, 0)}


def test_added_files_change_the_count_of_steps_from_the_next_epoch(found):
    results = found[1][0]["added_files"]
    for changed, again in (results["true"], results["false"]):
        assert flat(changed["seen"]) == [*range(8, 20), *range(20, 36), *range(20)]
        assert (changed["updates"], changed["epoch"], changed["rate"]) == (8, 2, 0)
        assert again == changed | {"seen": changed["seen"][2:]}
    assert "Set max_steps" in results["mixture"]


def test_a_checkpoint_of_one_rank_resumes_on_two(found):
    for jobs, steps in zip(found[2], plain(filtered(), 2), strict=True):
        result = jobs["from_one_rank"]
        assert (result["seen"], result["updates"], result["rate"]) == (steps[4:], 8, 0)


def test_a_rank_with_no_row_in_a_step_adds_nothing_to_the_gradient(found):
    alone = found[1][0]["single_rows"]
    for jobs, steps in zip(found[2], plain(sentences(5), 2, step_rows=2, epochs=1, remainder="keep"), strict=True):
        assert all(seen == step for seen, step in zip(jobs["single_rows"]["seen"], steps, strict=True) if step)
        assert jobs["single_rows"]["weights"] == pytest.approx(alone["weights"], abs=1e-6)
        assert all(map(math.isfinite, jobs["own_counts"]["weights"]))


def test_a_state_that_is_saved_after_training_holds_the_last_position(found):
    assert found[1][0]["saved_by_hand"] == plain(sentences())[0]


def test_a_stop_of_the_feed_ends_training_and_resumes_with_its_schedule(found):
    result = found[1][0]["stopped"]
    assert (result["seen"], result["updates"], result["rate"]) == (plain(sentences())[0], 8, 0)


def test_an_epoch_of_unknown_length_ends_with_its_data(found):
    assert found[1][0]["open_ended"] == plain(filtered())[0][: STEPS_AFTER[5]]


def test_a_checkpoint_before_the_optimizers_step_gives_its_batches_again(found):
    result = found[1][0]["interrupted"]
    assert result["error"].startswith("ZeroDivisionError") and "closed" in result["closed"]
    assert result["resumed"]["seen"] == plain(sentences())[0][4:]


@on_both
def test_evaluation_counts_each_row_once(found, ranks):
    for jobs in found[ranks]:
        metrics = jobs["evaluated"]
        for name, rows in [("uneven", 11), ("one row", 1)]:
            assert metrics[f"eval_{name}_rows"] == order(numbered(sentences(rows)))
            assert metrics[f"eval_{name}_losses"] == rows
            assert metrics[f"eval_{name}_loss"] == pytest.approx(metrics[f"whole {name}"], rel=1e-6)


def test_evaluation_between_updates_leaves_the_training_rows_alone(found):
    assert found[1][0]["evaluated_in_training"] == {"seen": plain(sentences())[0], "rows": [11, 22]}


@on_both
def test_replicas_train_on_the_same_rows_and_predict_each_once(found, ranks):
    expected = {"seen": plain(sentences(), epochs=1)[0], "rows": order(numbered(filtered())), "logits": 27}
    assert [jobs["replicated"] for jobs in found[ranks]] == [expected] * ranks


@on_both
def test_with_no_adapter_every_rank_is_told_the_line_to_write(found, ranks):
    for jobs, steps in zip(found[ranks], plain(sentences(), ranks, epochs=1), strict=True):
        errors = jobs["refused"]
        for case in ("loader", "dataset", "batched", "evaluation"):
            assert "from raydata_feed.integrations.transformers import Trainer" in errors[case]
        assert "from raydata_feed.integrations.accelerate import load" in errors["prepared"]
        assert "takes the dataset, not its loader" in errors["adapter"]
        assert errors["plain"] == steps


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("peek", "would take the rest of an epoch"),
        ("no position", "set ignore_data_skip=True"),
        ("other data", "belongs to another dataset"),
        ("wider filter", "more than the 27 rows that were counted"),
        ("varying", "Set max_steps"),
        ("empty", "3 rows, which make no step"),
        ("pad", "Use 'keep' or 'drop'"),
        ("collator", "data_collator would not run"),
        ("option", "feed_options has 'epochs'"),
    ],
)
def test_trainer_names_a_misuse(found, case, message):
    assert message in found[1][0]["misused"][case]


@on_both
@pytest.mark.skipif(not find_spec("trl"), reason="needs trl")
def test_the_mixin_makes_sft_trainer_exact(found, ranks):
    for jobs, steps in zip(found[ranks], plain(sentences(), ranks), strict=True):
        result = jobs["fine_tuned"]
        assert (result["seen"], result["resumed"]) == (steps, steps[6:])
        assert result["losses"] == pytest.approx([found[1][0]["fine_tuned"]["losses"][0]] * 2, rel=1e-5)
        assert "skip_prepare_dataset" in result["unprepared"]


@on_both
def test_accelerate_sees_a_plain_loops_rows_and_updates_at_each_epochs_end(found, ranks):
    for jobs, steps in zip(found[ranks], plain(sentences(), ranks), strict=True):
        results = jobs["accelerated"]
        for name, first in [("unbroken", 0), ("4", 4), ("7", 7), *[("14", 14)] * (ranks == 1)]:
            assert results[name]["seen"] == steps[first:]
            assert results[name]["updates"] == [step for step in STEPS_AFTER if first < step <= 14]
            assert results[name]["weights"] == results["unbroken"]["weights"]


def test_accelerate_resumes_on_another_number_of_ranks(found):
    assert found[1][0]["accelerated"]["from two ranks"]["seen"] == plain(sentences())[0][4:]


@on_both
def test_gather_for_metrics_gives_each_row_once(found, ranks):
    rows = dict.fromkeys(["tensors", "objects"], order(numbers(11)))
    for jobs in found[ranks]:
        assert jobs["gathered"] == {"keep": rows, "pad": rows, "replicas": rows, "afterwards": [1] * ranks}


def test_no_framework_is_imported_unless_it_is_used():
    code = "import sys, raydata_feed as rf; list(rf.load(rf.range(4).batch(2))); print(*sys.modules)"
    assert not {"accelerate", "transformers", "torch"} & set(run_python("-c", code).split())
