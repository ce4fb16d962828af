import pytest

from jaxmind import LLM
from tests.support.checkpoints import SMALL


@pytest.fixture(scope="session")
def llm(talker):
    with LLM(talker, **SMALL) as llm:
        yield llm
