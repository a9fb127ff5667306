import pytest

from .support import Command


@pytest.fixture
def pullback(tmp_path):
    return Command(tmp_path)
