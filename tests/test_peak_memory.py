import sys

import pytest
from peak_memory import run_measured

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory in Linux's units")


def test_only_the_commands_own_memory_counts():
    ballast = b"x" * 400_000_000
    status, output, peak = run_measured(sys.executable, "-c", "print(len(b'x' * 100_000_000)); raise SystemExit(3)")
    del ballast
    assert (status, output) == (3, "100000000\n")
    assert 0.1 < peak < 0.2
