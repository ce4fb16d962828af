"""The README and the pages of docs/: their examples run, and their links lead somewhere.

An example that CI cannot run has a comment above it, such as `<!-- not run: needs a GPU -->`.
"""

import subprocess
from pathlib import Path

import pytest

from tests.support.eval_tasks import write_stand_in_datasets
from tests.support.pages import anchors, blocks, examples, links, run_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Naming `bash` or `py` must not get an example past the tests.
LANGUAGES = {"sh", "python", "json", "yaml", "toml", "jinja", "text", ""}


@pytest.mark.integration
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    write_stand_in_datasets(tmp_path / "work")
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_parses(page):
    for block in blocks(page):
        assert block.language in LANGUAGES, f"{page.name}:{block.line}"
        if block.language == "python":
            compile("\n" * block.line + block.code, page, "exec")
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


@pytest.mark.parametrize(
    ("language", "fault"), [("sh", "false | true\ntrue"), ("python", "raise SystemExit")]
)
def test_blocks_share_their_state_and_a_failure_names_its_line(tmp_path, language, fault):
    (page := tmp_path / "page.md").write_text(
        "```sh\nword=a\n```\n```python\nword = 'b'\n```\n"
        "<!-- not run: it fails -->\n\n```sh\nfalse\n```\n"
        "```sh\necho $word > file\n```\n```python\nopen('file', 'a', 1).write(word + '\\n')\n```\n"
        f"```{language}\n{fault}\n```\n"
    )
    with pytest.raises(AssertionError, match=r"page\.md:18 failed"):
        run_examples(page, tmp_path)
    assert (tmp_path / "work/file").read_text() == "a\nb\n"
