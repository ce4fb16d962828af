import io
import json
import re
import subprocess
import sys

import pytest

from jaxmind import LLM, SamplingParams
from jaxmind._package import CONFIGS
from jaxmind.cli import main
from jaxmind.cli.options import read_preset, resolve
from jaxmind.config import EngineConfig
from jaxmind.jobs.roofline import Ceilings
from tests.support.checkpoints import SMALL

SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
GREEDY = ["--temperature=0", "--max-tokens=8", "--ignore-eos"]


@pytest.fixture(scope="module")
def llm(talker):
    return LLM(talker, **SMALL)


def test_generate_prints_the_completion_alone(talker, llm):
    command = [
        sys.executable,
        "-m",
        "jaxmind",
        "generate",
        talker,
        "--prompt",
        "Hi",
        *GREEDY,
        *SMALL_FLAGS,
    ]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout.decode() == llm.generate("Hi", SamplingParams(0, 8, True))[0].text + "\n"
    assert done.stderr.count(b"xla kernel backend") == 1


def test_generate_as_json_with_flags_over_a_preset(talker, tmp_path, capsys):
    (preset := tmp_path / "preset.yaml").write_text(
        "max-tokens: 3\nn: 2\nignore_eos: yes\nmin_p: 1e-3"
    )
    flags = ["--config", str(preset), "--max-tokens=5", '--logit-bias={"9": 100}', "--logprobs=0"]
    main(["generate", str(talker), "--prompt=Hi", "--json", *flags, *SMALL_FLAGS])
    samples = json.loads(capsys.readouterr().out)["samples"]
    assert [(sample["token_ids"], len(sample["logprobs"])) for sample in samples] == [
        ([9] * 5, 5)
    ] * 2


def test_generate_with_a_system_message_is_a_chat(talker, llm, capsys):
    main(["generate", str(talker), "--prompt=Hi", "--system=Be", "--json", *GREEDY, *SMALL_FLAGS])
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
    expected = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert json.loads(capsys.readouterr().out)["prompt_token_ids"] == expected


def test_chat_remembers_forgets_and_survives_a_long_turn(talker, llm, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"a\n{'x' * 200}\nb\n/clear\nb\n/exit\nc\n"))
    main(["chat", str(talker), *GREEDY, *SMALL_FLAGS])

    def reply(*turns):
        roles = ["user", "assistant", "user"]
        messages = [
            {"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)
        ]
        return llm.chat(messages, SamplingParams(0, 8, True))[0].text

    printed = capsys.readouterr()
    assert printed.out == f"{reply('a')}\n{reply('a', reply('a'), 'b')}\n{reply('b')}\n"
    assert "no room for output" in printed.err


@pytest.mark.parametrize(
    "door", ["--max-num-seqs=1 --max-num-batched-tokens=16", "--pipeline --max-num-seqs=8"]
)
@pytest.mark.integration
def test_bench(tiny, tmp_path, capsys, monkeypatch, door):
    if "--pipeline" in door:  # Measuring them takes seconds, and does not depend on the door.
        monkeypatch.setattr("jaxmind.jobs.bench.measure_ceilings", lambda *_: Ceilings(1e9, 1e9))
    folder = tiny().copy(tmp_path, vocab_size=10001, max_position_embeddings=1024)
    main(["bench", "single", f"--model={folder}", "--load-format=dummy", *door.split()])
    assert re.match(
        r"single: [\d,]+ tokens/s, \d+% of the roofline's [\d,]+ \(cpu: ", capsys.readouterr().out
    )


@pytest.mark.integration
def test_bench_times_a_peer_as_json(tiny, capfd):
    folder = tiny(vocab_size=10001, max_position_embeddings=1024).folder
    capfd.readouterr()
    main(["bench", "single", f"--model={folder}", "--engine=transformers", "--json"])
    result = json.loads(capfd.readouterr().out)
    assert (result["engine"], result["workload"], result["tokens"]) == (
        "transformers",
        "single",
        512,
    )
    assert result["tokens_per_second"] == 512 / result["seconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate ./absent --prompt a", "no folder ./absent"),
        ("generate MODEL", "--prompt"),
        ("generate MODEL --prompt a --temperture 1", "--temperature"),
        ("generate MODEL --prompt a --max-tokens many", "'many'"),
        ("generate MODEL --prompt a --top-p 2", "top_p=2.0"),
        ("generate MODEL --prompt a --logit-bias {", "--logit-bias"),
        ("generate MODEL --prompt a --logprobs 1", "--json"),
        ("generate MODEL --prompt a --config absent", "interactive, reproducible"),
        ("bench mixd-8b", "did you mean 'mixed-8b'"),
        ("bench single-8b single-8b", "name it once"),
        ("bench single --model MODEL", "token ids up to 10000"),
        ("bench --engine vllm", "needs the package vllm"),
        ("bench --engine transformers --dtype float16", "leave out dtype"),
        ("bench schema-8b --engine transformers", "cannot run schema-8b"),
        ("train", "No such command"),
    ],
)
def test_a_mistake_gets_one_line(talker, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main([str(talker) if word == "MODEL" else word for word in arguments.split()])
    printed = capsys.readouterr()
    assert stop.value.code
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_token: 3", "did you mean 'max_tokens'"),
        ("- a", "must hold settings"),
        ("a: [", "not valid YAML"),
        ("n: 1\nn: 2", "line 2 sets n again"),
        ("n: !!python/name:os.getcwd", "not valid YAML"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_bad_presets(tmp_path, content, message):
    (tmp_path / "preset.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_preset(str(tmp_path / "preset.yaml"))


@pytest.mark.parametrize("preset", sorted(path.stem for path in (CONFIGS / "presets").iterdir()))
def test_shipped_presets_are_valid(preset):
    settings, sampling = resolve(preset)
    assert (EngineConfig(**settings), SamplingParams(**sampling)) != (
        EngineConfig(),
        SamplingParams(),
    )
