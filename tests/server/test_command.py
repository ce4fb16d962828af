"""What `jaxmind serve` refuses before it looks for the model, which here does not exist."""

import socket

import pytest

from jaxmind import extras
from jaxmind.cli import main


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("JAXMIND_API_KEY", raising=False)
    monkeypatch.setattr(extras, "find_spec", lambda _: True)

    def run(*flags):
        with pytest.raises(SystemExit, match="1"):
            main(["serve", str(tmp_path / "absent"), *flags])
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} of 127.0.0.1 is in use" in refusal(f"--port={port}")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port=70000", "from 0 to 65535"),
        ("--host=", "--host is empty"),
        ("--api-key=", "is empty"),
        ("--api-key=two words", "without spaces"),
        ("--max-queue=-1", "at least 0"),
        ("--max-body-bytes=0", "at least 1"),
        ("--shutdown-timeout=nan", "use a number"),
        ("--top-p=2", "top_p=2.0"),
    ],
)
def test_a_bad_flag(refusal, flag, message):
    assert message in refusal(flag)


def test_an_empty_key_in_the_environment(refusal, monkeypatch):
    monkeypatch.setenv("JAXMIND_API_KEY", "")
    assert "is empty" in refusal()


def test_a_preset_that_would_reshape_responses(refusal, tmp_path):
    (preset := tmp_path / "preset.yaml").write_text("n: 2")
    assert "n is for each request" in refusal(f"--config={preset}")


def test_a_missing_extra(refusal, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert "pip install 'jaxmind[serve]'" in refusal()
