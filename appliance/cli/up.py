"""`tokenbooth up`."""

import signal
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import click

from appliance import clock
from appliance.cli.common import Invocation, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.cli.welcome import Welcome, welcome_text
from appliance.errors import Conflict
from appliance.host.home import Home
from appliance.host.locks import Lock, is_held
from appliance.host.processes import forbid_core_dumps, ignore_stop_signals, stop_signals
from appliance.host.service.layout import TARGET, is_service

if TYPE_CHECKING:
    from appliance.host.ports import Port
    from appliance.host.preparation import Prepared
    from appliance.host.settings import Settings


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--port", type=click.IntRange(1, 65535), help="The default is 8000.")
@click.option(
    "--simulate",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Use N simulated GPUs, with no download.",
)
@click.option(
    "--replace",
    is_flag=True,
    help="Serve MODEL as it is now in place of its live version, with no gate or rollout.",
)
@with_invocation
def up(
    invocation: Invocation,
    models: tuple[str, ...],
    port: int | None,
    simulate: int | None,
    replace: bool,
) -> None:
    """Run the box in the foreground, until Ctrl-C.

    A MODEL is a hub name, a folder or a manifest. With none, the models that are live are served,
    and on the first run one that suits the machine.

    \b
    Examples:
      tokenbooth up
      tokenbooth up Qwen/Qwen3-8B --port 8080
      tokenbooth up --simulate 4
    """
    from appliance.host.backup.swap import finish_restore
    from appliance.host.certificates import check_certificate
    from appliance.host.ports import Port, check_admin_port, check_port
    from appliance.host.preparation import prepare_box
    from appliance.host.settings import load_settings

    home, progress, stop = invocation.home, ProgressLine(), _StopSignals()
    if is_service(home):
        raise Conflict(
            f"{home.root} belongs to the service. Start that with `systemctl start {TARGET}`, "
            "or choose another folder with --home."
        )
    forbid_core_dumps()
    home.prepare()
    with _claim(home), ExitStack() as claims:
        if finish_restore(home):
            progress.say("Finished a restore that had been interrupted.")
        settings = load_settings(home)
        held = claims.enter_context(closing(Port(port, settings)))
        check_admin_port(settings.network)
        check_certificate(home, settings.network)
        with progress:
            prepared = prepare_box(
                home, settings, models, simulate, progress, replace=replace, say=progress.say
            )
            # The first run takes minutes, in which the port may have been taken.
            check_port(held.number, settings.network.address)
            stop.interrupting = False
            _serve(invocation, settings, prepared, held, progress, stop)
    ignore_stop_signals()
    progress.say("Stopped.")


class _StopSignals:
    """Until there are processes to stop in order, a signal just interrupts."""

    def __init__(self) -> None:
        self.count = 0
        self.interrupting = True
        for number in stop_signals():
            signal.signal(number, self._received)

    def _received(self, *_: object) -> None:
        self.count += 1
        if self.interrupting:
            raise KeyboardInterrupt


def _claim(home: Home) -> Lock:
    from appliance.host.running import any_desk_lives

    if lock := Lock.take(home.lock("up")):
        # The children of an `up` that was killed outright stop by themselves.
        for _ in range(100):
            if not (is_held(home.lock("controller")) or any_desk_lives(home)):
                return lock
            time.sleep(0.1)
        lock.release()
    raise Conflict(
        f"A box is already running, or still stopping, in {home.root}. "
        "See `tokenbooth status`, or choose another folder with --home."
    )


def _serve(
    invocation: Invocation,
    settings: "Settings",
    prepared: "Prepared",
    port: "Port",
    progress: ProgressLine,
    stop: _StopSignals,
) -> None:
    from appliance.fleet.maintenance import closed_note
    from appliance.host.supervisor import Supervisor
    from appliance.store.database import Store
    from appliance.tenants.first_run import first_tenant

    home = invocation.home
    with Store(home.store) as store:
        home.prepare_sockets()
        supervisor = Supervisor(home, settings, store, port, lambda: stop.count)
        try:
            if not supervisor.start(progress):
                return
            # Only now, so that a start that fails does not use up the one showing of the key.
            first = first_tenant(store, clock.now())
            supervisor.wait_until_applied()
            box = Welcome(
                url=supervisor.url,
                home=str(home.root),
                device=prepared.device,
                gpus=len(prepared.gpus),
                models=prepared.models,
                embedding_models=prepared.embedding_models,
                currency=settings.billing.currency,
                tenant=first.name if first else None,
                key=first.key if first else None,
                credit_nano=first.credit_nano if first else None,
            )
            progress.clear()
            invocation.show(box, lambda: welcome_text(box, default_home=home == Home.find()))
            if closed := closed_note(store):
                progress.say(closed)
            supervisor.keep_running(
                lambda e: progress.say(f"{e.severity}: {e.subject}: {e.message}")
            )
        finally:
            supervisor.stop(progress)
            home.remove_sockets()
