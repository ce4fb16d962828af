"""Servers on loopback, and plain ways to talk to them."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest

PATIENCE = 120  # Seconds. It only keeps a broken server from hanging the tests.
NAME = "org/tiny"
HELLO = [{"role": "user", "content": "Hello"}]
# The client says "deprecated" at each call of /v1/completions.
MARKS = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:deprecated$")]


def require_extras():
    for module in ("fastapi", "uvicorn", "prometheus_client", "openai"):
        pytest.importorskip(module)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Served:
    def __init__(self, port, key=None):
        from openai import OpenAI

        self.port, self.url = port, f"http://127.0.0.1:{port}/v1"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.options = {"base_url": self.url, "api_key": key or "none", "max_retries": 0}
        self.client = OpenAI(timeout=PATIENCE, **self.options)

    def complete(self, prompt="Hi", extra=None, **fields):
        return self.client.completions.create(model=NAME, prompt=prompt, extra_body=extra, **fields)

    def chat(self, extra=None, **fields):
        create = self.client.chat.completions.create
        return create(model=NAME, messages=HELLO, extra_body=extra, **fields)

    def send(self, method, path, body=None, headers=None):
        """The connection, with its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, self.headers if headers is None else headers)
        return connection

    def ask(self, *request):
        with closing(self.send(*request)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        return sum(
            sample.value
            for family in text_string_to_metric_families(self.ask("GET", "/metrics")[1])
            for sample in family.samples
            if sample.name == f"jaxmind_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_empty(self):
        names = ("admitted_seqs", "active_seqs", "waiting_seqs", "active_blocks")
        wait_for(lambda: not any(map(self.metric, names)))


@contextmanager
def server_process(folder, log, flags, key):
    """Yields the server, with its `process` and its `log`."""
    require_extras()
    command = [sys.executable, "-m", "jaxmind", "serve", folder, "--port=0", *flags]
    environment = os.environ | {"JAXMIND_API_KEY": key}
    with log.open("w") as errors:
        process = subprocess.Popen(command, stderr=errors, env=environment)

    def announcement():
        assert process.poll() is None, log.read_text()
        return re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())

    try:
        served = Served(int(wait_for(announcement)[1]), key)
        served.process, served.log = process, log
        with served.client:
            yield served
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text()
