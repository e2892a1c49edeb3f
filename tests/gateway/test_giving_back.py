"""Memory that a worker has freed goes back to the system."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, re
from appliance.gateway.collector import keep_giving_back

def mebibytes():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024

async def main():
    # What is still used lies among what is freed, so the heap cannot simply shrink.
    kept = [b"x" * (4000 + n % 2) for n in range(16_000)][::500]
    before = mebibytes()
    giving = asyncio.create_task(keep_giving_back(0.01))
    async with asyncio.timeout(60):
        while mebibytes() > before - 40:
            await asyncio.sleep(0.05)

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps it")
def test_of_60_mib_that_were_freed_40_leave_the_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
