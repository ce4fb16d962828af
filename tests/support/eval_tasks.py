"""Small lm-eval tasks of each kind, written to a folder from seeded arithmetic."""

import json
import random

import yaml

TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "story",
        "num_fewshot": 0,
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n", "."], "do_sample": False, "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder, documents):
    rng, rows = random.Random(0), []
    for _ in range(documents + 8):
        a, b, thing = rng.randint(1, 9), rng.randint(1, 9), rng.choice(["pears", "cafés", "owls"])
        totals = rng.sample([a + b, a + b + 1, a * b + 20, 100 + a], 4)
        question = f"A town has {a} {thing} and gets {b} more. How many {thing} does it have?"
        choices = [f"It has {total} {thing}" for total in totals]
        story = " ".join(rng.choices([question, *choices], k=rng.randint(1, 14)))
        rows.append(
            {"question": question, "choices": choices, "gold": totals.index(a + b), "story": story}
        )
    files = {}
    for split, part in (("train", rows[:8]), ("test", rows[8:])):
        files[split] = str(folder / f"{split}.jsonl")
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
        splits = {"training_split": "train", "fewshot_split": "train", "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.dump({"task": name, **source, **splits, **task}))
