import pytest

from tests.support.processes import Shell
from tests.support.s3 import S3Server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def settings(alone, s3):
    """The variables of a cluster that has no workers yet."""
    _, exported = alone.up()
    return exported | s3.env


@pytest.fixture
def user(tmp_path_factory, settings):
    """A shell that shares only Temporal and the bucket with the workers."""
    with Shell(tmp_path_factory.mktemp("user"), **settings) as shell:
        yield shell
