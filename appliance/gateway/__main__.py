"""The root of the gateway's processes: `python -m appliance.gateway HOME [PORT]`.

It starts the desk, then lets Granian keep the workers. Without the desk, it stops. If a gateway is
already serving the home, this one takes over from it.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from appliance.errors import TokenboothError
from appliance.gateway.app import create_app
from appliance.gateway.doorway import Doorway, TrustedProxies
from appliance.gateway.handover import Offer, Predecessor, url_file
from appliance.gateway.parts import with_shortcut
from appliance.gateway.server import Server
from appliance.gateway.worker import Worker
from appliance.host.certificates import CertificateFiles
from appliance.host.home import Home
from appliance.host.lingering import App
from appliance.host.locks import Lock
from appliance.host.memory import use_one_heap
from appliance.host.private_files import write_private
from appliance.host.processes import allow_most_open_files, forbid_core_dumps, notify_systemd
from appliance.host.running import REPLACED, starting_settings, worker_count
from appliance.observe.logs import log_to_stderr, set_level
from appliance.tenants.salts import SECRET_BYTES, credential, read_master_secret


def _keep_from_workers(only_ours: ExitStack) -> None:
    """Workers are forked. One that kept the desk's input open would keep the desk alive after we
    are killed, and one that kept our signal handlers would ignore a stop while it starts."""
    stops = {signal.SIGINT, signal.SIGTERM}

    def in_worker() -> None:
        only_ours.close()
        for number in stops:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, stops),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, stops),
        after_in_child=in_worker,
    )


def _read_secret(home: Home) -> bytes:
    """systemd copies the file whatever its mode, and hands over a filler when it is missing.
    In both cases it is the file that must be complained of."""
    if handed := credential():
        exposed = home.master_secret.exists() and home.master_secret.stat().st_mode & 0o077
        if exposed or handed.stat().st_size != SECRET_BYTES:
            del os.environ["CREDENTIALS_DIRECTORY"]
    return read_master_secret(home.master_secret)


def main(root: str, chosen_port: str | None = None) -> int:
    home = Home(Path(root))
    settings, master_secret = starting_settings(home), _read_secret(home)
    set_level(settings.logs.level)
    network, port = settings.network, int(chosen_port or settings.gateway.port)
    url = network.local_url(port)

    # One gateway starts at a time, so that each has one predecessor.
    starting, only_ours = ExitStack(), ExitStack()
    only_ours.push(starting).enter_context(Lock.wait(home.lock("gateway-start")))
    predecessor = Predecessor(home)
    starting.callback(predecessor.close)
    listeners = predecessor.listeners(network.address, port, worker_count(home, settings))

    desk_id = secrets.token_hex(6)
    desk_socket = home.sockets / f"desk-{desk_id}"
    arguments = [root, desk_id, str(desk_socket), url]
    command = [sys.executable, "-P", "-m", "appliance.gateway.desk", *arguments]

    def take_over(server: Server) -> None:
        write_private(url_file(home), url.encode())
        predecessor.retire()
        offer = Offer(home)
        only_ours.callback(offer.close)
        server.on_stop = offer.withdraw
        threading.Thread(target=offer.wait, args=[listeners, server.make_way], daemon=True).start()
        starting.close()
        desk.send_signal(signal.SIGUSR2)

    def load_app() -> App:
        worker = Worker(home, settings, master_secret, desk_socket)
        proxies = TrustedProxies(network.trusted_proxies)
        app = with_shortcut(create_app(worker), worker)
        return Doorway(app, home, proxies, server.cues, worker.retiring, server.front())

    # Leaving this block closes the desk's input, and waits for it to settle what is left.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as desk:
        assert desk.stdin is not None
        assert desk.stdout is not None
        only_ours.callback(desk.stdin.close)
        _keep_from_workers(only_ours)
        try:
            if not desk.stdout.readline():
                return 1
            files = CertificateFiles.of(home, network)
            private = home.sockets / f"gr-{desk_id}"
            server = Server(settings, listeners, private, files, desk, take_over)
            try:
                server.serve(target_loader=load_app, wrap_loader=False)
            finally:
                server.remove_private_sockets()
        finally:
            desk_socket.unlink(missing_ok=True)
    return REPLACED if server.was_replaced else 1 if desk.returncode else 0


if __name__ == "__main__":
    log_to_stderr("gateway")
    forbid_core_dumps()
    use_one_heap()
    allow_most_open_files()
    try:
        sys.exit(main(*sys.argv[1:]))
    except TokenboothError as error:
        notify_systemd(f"STATUS={error}")
        sys.exit(f"tokenbooth: {error}")
