import compileall
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from appliance.host.home import Home
from appliance.registry.manifest_files import CPU_DEFAULT, choose_manifest
from appliance.registry.weights import HubUnreachable, ensure_weights
from appliance.store.database import Store
from appliance.store.migrations import migrate
from tests.support.box import Box
from tests.support.shared_data import ROOT

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, which commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise under `nohup`, where a closed terminal would stop nothing.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_configure(config):
    """Where Python is told to write no bytecode, each process of a test would compile it anew."""
    if not hasattr(config, "workerinput"):
        for package in ("appliance", "tui"):
            compileall.compile_dir(ROOT / package, quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a box run in one process: all of real vLLM's, and otherwise a file's."""
    for item in items:
        if item.get_closest_marker("xdist_group"):
            continue
        group = "vllm" if item.get_closest_marker("vllm") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "control.db"
    migrate(path)
    return path


@pytest.fixture
def home(tmp_path, empty_store):
    home = Home(tmp_path / "home")
    home.prepare()
    home.prepare_sockets()
    shutil.copy(empty_store, home.store)
    yield home
    home.remove_sockets()


@pytest.fixture
def store(home):
    with Store(home.store) as store:
        yield store


@pytest.fixture(scope="session")
def sim_box(tmp_path_factory):
    """Shared: two engines and two workers. A test leaves its processes and pools as they were."""
    settings = "[gateway]\nworkers = 2\n"
    with Box(tmp_path_factory.mktemp("sim"), "--simulate", 4, settings=settings) as box:
        yield box


@pytest.fixture
def box(sim_box):
    """The shared simulated box, with fast engines whose faults are reset afterwards."""
    sim_box.inject(tokens_per_second=2000)
    yield sim_box
    sim_box.reset_faults()
    # A stream that its client has just left would count among the next test's tokens and slots.
    sim_box.wait_until_settled()


@pytest.fixture(scope="session")
def trial_weights(tmp_path_factory):
    try:
        manifest = choose_manifest(None, Home(tmp_path_factory.mktemp("empty")), "cpu", None)
        return ensure_weights(manifest, lambda _: None)
    except HubUnreachable as error:
        pytest.skip(f"REAL vLLM WAS NOT TESTED, since the model cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def real_box(tmp_path_factory, trial_weights):
    """Shared: real vLLM with the trial model. A test leaves it with one ready engine."""
    folder, settings = tmp_path_factory.mktemp("real"), '[logs]\nlevel = "debug"\n'
    with Box(folder, CPU_DEFAULT, settings=settings, start_seconds=1800) as box:
        yield box
