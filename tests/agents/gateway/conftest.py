from itertools import count

import pytest

from tests.support.model import says
from tests.support.puppet import Puppets


@pytest.fixture
def puppets(tmp_path, model):
    samples = count(1)
    model.script = lambda _: says(f"sample {next(samples)}")
    yield (puppets := Puppets(tmp_path / "puppets"))
    puppets.release()
