import os
import tempfile

from tests import doubles, jobs


def pytest_configure(config):
    # Each rank writes NCCL's log here. It must be set before the first rank is forked.
    logs = tempfile.TemporaryDirectory(prefix="pgx-logs")
    config.add_cleanup(logs.cleanup)
    os.environ["PGX_TEST_LOGS"] = logs.name
    os.environ["TORCH_PGX_HISTORY_DIR"] = logs.name
    if not jobs.ON_GPU and not hasattr(config, "workerinput"):  # once, before xdist's workers
        doubles.build()
