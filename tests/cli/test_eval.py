"""`microscale eval` against lm-eval's own hf backend, on tasks in local files."""

import json
import random
from unittest import mock

import datasets
import lm_eval
import numpy as np
import pytest
import torch
import yaml
from chats import chat_tokenizer, text_model
from lm_eval.api.metrics import mean
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny_models import SAMPLE_TEXT

from microscale.evaluation import running
from microscale.evaluation.scores import paired_error

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "guess": {"output_type": "loglikelihood", "doc_to_target": "{{choices[0]}}"},
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{question * 9}}",
        "doc_to_text": "",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e", "in"], "max_gen_toks": 12},
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    tokenizer, words, draw = chat_tokenizer("smollm2"), SAMPLE_TEXT.split(), random.Random(0)
    torch.manual_seed(0)
    model = text_model("granitemoe", tokenizer, max_position_embeddings=128)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = [
        {
            "question": " ".join(draw.sample(words, draw.choice([2, 9, 50]))),
            "choices": draw.sample(words, 3),
            "label": n % 3,
        }
        for n in range(16)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {
        "data_files": {"test": str(tmp_path / "data.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, task in TASKS.items():
        settings = {"task": name, "doc_to_text": "question"} | common | task
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "blind.yaml").write_text(
        yaml.safe_dump(common | TASKS["choose"] | {"task": "blind", "doc_to_text": "Q"})
    )
    group = {
        "group": "both",
        "task": ["choose", "blind"],
        "aggregate_metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    return tmp_path


def scores(command, *arguments):
    status, out, err = command("eval", *arguments, "--json")
    assert status == 0, err
    return {(row["task"], row["metric"], row["model"]): row for row in json.loads(out)}


@pytest.mark.parametrize("as_chat", [False, True])
def test_the_scores_are_those_of_the_hf_backend(command, folder, as_chat):
    files = [str(folder / f"{name}.yaml") for name in (["choose", "write"] if as_chat else TASKS)]
    options = ["--apply-chat-template", "--num-fewshot", 1] * as_chat
    ours = scores(command, folder, "--tasks", ",".join(files), *options)
    theirs = lm_eval.simple_evaluate(
        HFLM(str(folder), device="cpu"),
        tasks=files,
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=as_chat,
        num_fewshot=1 if as_chat else None,
        bootstrap_iters=0,
    )["results"]
    expected = {
        (task, key.split(",")[0], str(folder)): value
        for task, values in theirs.items()
        for key, value in values.items()
        if key.endswith(",none") and "stderr" not in key
    }
    assert {key: row["score"] for key, row in ours.items()} == pytest.approx(expected, rel=1e-4)
    assert expected["write", "chrf", str(folder)] > 0 or as_chat


def test_recipes_and_saved_models_side_by_side(command, folder, tmp_path_factory):
    saved = str(tmp_path_factory.mktemp("saved") / "model")
    command("quantize", folder, "-o", saved, "--recipe", "mxfp4")
    arguments = (folder, "mxfp4", saved, "--tasks", "both", "--include-path", folder)
    found = scores(command, *arguments)
    for task in ("choose", "blind", "both"):
        first, recipe, same = (found[task, "acc", name] for name in (str(folder), "mxfp4", saved))
        assert recipe | {"model": saved} == same and first["difference"] is None
        assert recipe["difference"] == recipe["score"] - first["score"]
    errors = [
        found[task, "acc", "mxfp4"]["difference_standard_error"]
        for task in ("choose", "blind", "both")
    ]
    assert errors[2] == pytest.approx(np.hypot(*errors[:2]) / 2) and errors[2] > 0
    table = command("eval", folder, "mxfp4", "--tasks", folder / "choose.yaml", "--limit", 2)[1]
    assert table.split()[:7] == ["task", "metric", "model", "score", "±", "difference", "±"]


def test_a_paired_error():
    first = np.random.default_rng(0).normal(size=400)
    second = first + np.tile([0.1, -0.1], 200)
    assert paired_error([*first], [*second], mean) == pytest.approx(0.1 / 399**0.5)
    assert paired_error([*first], [*second], np.mean) == pytest.approx(0.005, rel=0.15)


def test_mistakes_are_one_line(command, folder):
    task = folder / "choose.yaml"
    for options, message in (
        (["--tasks", ","], "--tasks is empty"),
        (["--tasks", folder / "data.jsonl"], "cannot load"),
        (["mxfp5", "--tasks", task], "neither a TOML file nor a name"),
        (["--tasks", task, "--activation-format", "mxint8"], "give a recipe as well"),
    ):
        status, _, err = command("eval", folder, *options)
        assert status == 1 and message in err and err.count("\n") == 1


def test_tasks_that_shuffle_as_they_load_get_lm_evals_seed():
    manager = mock.Mock(load=lambda _: (random.random(), np.random.rand()))
    assert running._load_tasks(manager, []) == (
        random.Random(0).random(),
        np.random.RandomState(1234).rand(),
    )
