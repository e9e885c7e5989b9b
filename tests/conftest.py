import os
import tempfile

import pytest

from tests import doubles, jobs


def pytest_configure(config):
    # Each rank writes NCCL's log here. It must be set before the first rank is forked.
    logs = tempfile.TemporaryDirectory(prefix="pgx-logs")
    config.add_cleanup(logs.cleanup)
    os.environ["PGX_TEST_LOGS"] = logs.name


@pytest.fixture(scope="session", autouse=True)
def _built_doubles():
    if not jobs.ON_GPU:
        doubles.build()
