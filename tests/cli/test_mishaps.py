"""What goes wrong around a good command: the hub, the machine, the keyboard and the pipe."""

import gc
import io
import json
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jax
import pytest
from huggingface_hub import constants

import jaxmind
from jaxmind import extras
from jaxmind.checkpoint.source import Source
from jaxmind.cli import main
from tests.support.checkpoints import SMALL

COMMIT = "a" * 40


@pytest.fixture
def ending(capsys):
    """The exit status and the one line of a command that fails."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        [line] = [line for line in capsys.readouterr().err.splitlines() if "error:" in line]
        return stop.value.code, line

    return run


@pytest.fixture
def hub(talker, tmp_path, monkeypatch):
    """Stands in for the hub. It lists the files of org/model, and refuses all else."""
    refusals = {"gated": (403, "GatedRepo"), "nope": (404, "RevisionNotFound")}
    names = [path.name for path in talker.iterdir()] + ["trainer_state.json"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = next(
                (r for w, r in refusals.items() if w in self.path), (401, "RepoNotFound")
            )
            body = {}
            if "/api/models/org/model" in self.path and status == 401:
                files = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
                status, code = 200, ""
                body = files if "/tree/" in self.path else {"id": "org/model", "sha": COMMIT}
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("org/misspelt", "no such model: check the name"),
        ("org/gated", "it is gated"),
        ("org/model --revision nope", "no revision 'nope'"),
    ],
)
def test_a_model_that_the_hub_refuses(hub, ending, arguments, message):
    status, line = ending("generate", *arguments.split(), "--prompt=a")
    assert status == 1 and message in line


def test_offline_the_cache_is_used_as_far_as_it_goes(hub, ending, talker, tmp_path, monkeypatch):
    from huggingface_hub import snapshot_download

    snapshot_download("org/model", allow_patterns=[])  # Notes what the repository holds.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE forbids" in ending("generate", "org/other", "--prompt=a")[1]
    snapshot = tmp_path / "models--org--model/snapshots" / COMMIT
    snapshot.mkdir(parents=True, exist_ok=True)
    (snapshot / "config.json").symlink_to(talker / "config.json")
    assert Source.find("org/model", None, None).folder == snapshot
    _, line = ending("generate", "org/model", "--prompt=a")
    assert "safetensors of org/model is not cached, and HF_HUB_OFFLINE" in line


def test_a_missing_shard(ending, talker, tmp_path):
    (tmp_path / "config.json").symlink_to(talker / "config.json")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "b.safetensors"}}')
    assert "b.safetensors is missing" in ending("generate", tmp_path, "--prompt=a")[1]


def test_more_shards_than_devices(ending, talker, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    _, line = ending("generate", talker, "--prompt=a", "--tensor-parallel-size=2")
    assert "needs 2 devices, and JAX sees 1" in line


@pytest.mark.parametrize(
    "error",
    [MemoryError(), ValueError("RESOURCE_EXHAUSTED: 9 B"), RuntimeError("RESOURCE_EXHAUSTED\n...")],
    ids=["Python", "an allocation", "a step"],
)
def test_too_little_memory(ending, talker, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("jaxmind.engine.weight_source.load_decoder", fail)
    status, line = ending("generate", talker, "--prompt=a")
    assert status == 1 and "memory: free some" in line


@pytest.mark.parametrize(
    ("command", "extra"), [("eval absent --tasks a", "eval"), ("batch absent -i IN -o OUT", "data")]
)
def test_a_missing_extra(ending, tmp_path, monkeypatch, command, extra):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    paths = {"IN": tmp_path / "in.parquet", "OUT": tmp_path / "out.jsonl"}
    paths["IN"].touch()
    status, line = ending(*(paths.get(word, word) for word in command.split()))
    assert status == 1 and line.endswith(f"pip install 'jaxmind[{extra}]'")


def test_a_ctrl_c_that_the_garbage_collector_drops_still_ends_the_command(ending, monkeypatch):
    def start(*_, **__):
        def callback(*_):
            gc.callbacks.remove(callback)
            signal.raise_signal(signal.SIGINT)

        gc.callbacks.append(callback)
        gc.collect(0)
        for _ in range(6000):
            time.sleep(0.01)

    monkeypatch.setattr(jaxmind, "LLM", start)
    assert ending("generate", "any", "--prompt=a") == (130, "jaxmind: error: interrupted")


class TestWhileGenerating:
    COMMAND = ("generate", "any", "--prompt=a", "--ignore-eos", "--seed=1")

    @pytest.fixture(scope="class")
    @staticmethod
    def llm(talker):
        with jaxmind.LLM(talker, **SMALL) as llm:
            yield llm

    @pytest.fixture(autouse=True)
    def shared_engine(self, llm, monkeypatch):
        monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: nullcontext(llm))

    def test_ctrl_c(self, ending, monkeypatch):
        class Screen(io.StringIO):
            def write(self, text):
                if self.tell() and text != "\n":
                    signal.raise_signal(signal.SIGINT)
                return super().write(text or " ")

        monkeypatch.setattr(sys, "stdout", screen := Screen())
        assert ending(*self.COMMAND) == (130, "jaxmind: error: interrupted")
        assert screen.getvalue().endswith("\n")

    @pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
    def test_a_closed_pipe_ends_it_quietly(self, capsys, flags):
        reader, writer = os.pipe()
        os.close(reader)
        with (
            suppress(BrokenPipeError),
            open(writer, "w") as pipe,
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(SystemExit, match="1"),
        ):
            patch.setattr(sys, "stdout", pipe)
            patch.setattr(sys, "stderr", sys.stderr)  # click replaces both.
            main([*self.COMMAND, *flags])
        assert not capsys.readouterr().err
