import json
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

TRUTH = Path(__file__).resolve().parents[2] / "shared" / "truth"


@pytest.fixture(scope="session")
def truth():
    """The folder of measurements of the real runtimes; the test skips without it."""
    if not TRUTH.is_dir():
        pytest.skip("../shared/truth is absent")
    return TRUTH


@pytest.fixture(scope="session")
def truth_rows(truth):
    """Reads one of its .jsonl files."""
    return lambda name: [json.loads(line) for line in (truth / name).read_text().splitlines()]


def pytest_configure():
    """nohup and a shell's `&` leave these ignored, which the programs under test would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA GPU")
