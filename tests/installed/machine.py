"""A throwaway machine with a real systemd. See `boot.sh`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_for

_BARE = "[Unit]\nDefaultDependencies=no\n"
_ENDS_THE_RUN = "SuccessAction=exit-force\nFailureAction=exit-force\n"
_TARGETS = ("sysinit", "basic", "multi-user", "timers", "shutdown", "network-online")
_UNITS = {f"{name}.target": _BARE for name in _TARGETS} | {
    "systemd-journald.socket": f"""{_BARE}[Socket]
ListenStream=/run/systemd/journal/stdout
ListenDatagram=/run/systemd/journal/socket
PassCredentials=yes
""",
    "systemd-journald.service": f"""{_BARE}Requires=systemd-journald.socket
After=systemd-journald.socket
[Service]
Type=notify
ExecStart=/lib/systemd/systemd-journald
StandardOutput=null
""",
    "dbus.socket": f"{_BARE}[Socket]\nListenStream=/run/dbus/system_bus_socket\n",
    "dbus.service": f"""{_BARE}Requires=dbus.socket
After=dbus.socket
[Service]
Type=notify
ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile --systemd-activation
""",
    "polkit.service": f"""{_BARE}After=dbus.service
[Service]
Type=dbus
BusName=org.freedesktop.PolicyKit1
ExecStart=/usr/lib/polkit-1/polkitd --no-debug
""",
    "probe.service": f"{_BARE}{_ENDS_THE_RUN}[Service]\nType=oneshot\nExecStart=/bin/true\n"
    "StandardOutput=null\n",
    "driver@.service": f"""{_BARE}{_ENDS_THE_RUN}
Wants=systemd-journald.service dbus.service polkit.service multi-user.target
After=systemd-journald.service dbus.service polkit.service
[Service]
Type=oneshot
WorkingDirectory=/check/source
Environment=HOME=/root PYTHONDONTWRITEBYTECODE=1 PIP_NO_INDEX=1
ExecStart={sys.executable} -u -m tests.installed.driver %i
StandardOutput=append:/check/report.txt
""",
}
_PROGRAMS = ("unshare", "setpriv", "nsenter", "systemctl", "pkaction", "dbus-daemon")


class Machine:
    def __init__(self, scratch):
        self._scratch = scratch
        self.shared = scratch / "shared"
        (self.shared / "units").mkdir(parents=True)
        for name, text in _UNITS.items():
            (self.shared / "units" / name).write_text(text)

    def why_not(self):
        """None if it boots here."""
        if os.geteuid():
            return "it needs root"
        if Path(sys.executable).is_relative_to("/tmp"):
            return "its /tmp is empty, so it needs a clone that lies elsewhere"
        if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
            return f"it needs {', '.join(missing)}"
        try:
            done = self.boot("probe", seconds=120)
        except (OSError, StopIteration) as error:
            return f"it needs a cgroup of its own: {error!r}"
        return f"systemd did not boot: {done.stderr.strip()}" if done.returncode else None

    def boot(self, *mode, seconds):
        mounts = map(str.split, Path("/proc/mounts").read_text().splitlines())
        group = Path(next(m[1] for m in mounts if m[2] == "cgroup2"), f"tokenbooth-{os.getpid()}")
        group.mkdir()
        try:
            script = Path(__file__).with_name("boot.sh")
            return subprocess.run(
                ["unshare", "--mount", "--propagation=private", "sh", script, self._scratch, *mode],
                preexec_fn=lambda: (group / "cgroup.procs").write_text("0"),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=seconds,
            )
        finally:
            (group / "cgroup.kill").write_text("1")
            wait_for(lambda: "populated 0" in (group / "cgroup.events").read_text(), "its end")
            for folder, _, _ in os.walk(group, topdown=False):
                Path(folder).rmdir()
            shutil.rmtree(self._scratch / "layer", ignore_errors=True)
