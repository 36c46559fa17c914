"""On a CPU, a step reuses the memory of the one before."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource
from common.cluster.host import keep_freed_memory
keep_freed_memory()
bytearray(2**26)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(2**26)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_is_not_faulted_in_again_unless_the_user_has_set_malloc():
    assert page_faults() < 16 < page_faults(MALLOC_TRIM_THRESHOLD_="131072")
