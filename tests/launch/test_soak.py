import subprocess
import sys

import pytest

from harness import ROOT
from real_cluster import needs

MOUNTING = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_mixed_faults_lose_no_run_and_change_no_bit():
    if subprocess.run([needs(MOUNTING[0]), *MOUNTING[1:], "true"]).returncode:
        pytest.skip("needs a mount namespace, for the disks that it fills")
    subprocess.run([*MOUNTING, sys.executable, ROOT / "tests/soak.py", "200"], check=True)
