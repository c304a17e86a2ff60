import subprocess
import sys
from pathlib import Path

import pytest

import kestrel as ks

SOURCE = """
{imports}
kestrel.set_threads(3)
def listed():
    return [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "kestrel"]
assert listed() == [3]
with threadpoolctl.threadpool_limits(1):
    assert kestrel.threads() == 1 and listed() == [1]
with threadpoolctl.threadpool_limits(1, user_api="blas"):
    assert kestrel.threads() == 3
with threadpoolctl.threadpool_limits(2, user_api="kestrel"):
    assert kestrel.threads() == 2
assert kestrel.threads() == 3
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import threadpoolctl, kestrel",
        "import sys, kestrel; assert 'threadpoolctl' not in sys.modules; import threadpoolctl",
        "import pkgutil, kestrel; assert pkgutil.get_data('threadpoolctl', 'threadpoolctl.py'); import threadpoolctl",
    ],
)
def test_threadpoolctl_sees_and_limits_the_pool_whichever_is_imported_first(imports):
    command = [sys.executable, "-c", SOURCE.format(imports=imports)]
    done = subprocess.run(command, cwd=Path(ks.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
