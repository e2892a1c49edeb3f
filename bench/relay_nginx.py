"""Runs nginx in the foreground, as any user, with all of its files in one folder."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.benchmark.servers import listening

_FRAME = """
{user} daemon off; worker_processes 1; pid nginx.pid; error_log stderr; worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
  access_log off;
  client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c;
  uwsgi_temp_path d; scgi_temp_path e;
  {site}
}}
"""


def find_nginx() -> str:
    found = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    return found or sys.exit("This needs nginx. On Debian or Ubuntu: apt-get install nginx-light")


def nginx_version() -> str:
    said = subprocess.run([find_nginx(), "-v"], capture_output=True, text=True, check=True).stderr
    return "nginx " + said.partition("/")[2].strip()


@contextmanager
def nginx(folder: Path, site: str, port: int) -> Iterator[int]:
    """Gives the master's pid, once `site` listens on `port`."""
    folder.mkdir()
    # Under root the worker would become `nobody`, and be shut out of our private folder.
    user = "user root;" if os.geteuid() == 0 else ""
    (folder / "nginx.conf").write_text(_FRAME.format(user=user, site=site))
    command = [find_nginx(), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"]
    with listening(command, port) as pid:
        yield pid
