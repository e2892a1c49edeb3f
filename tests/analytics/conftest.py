import shutil

import pytest

from appliance.analytics.export import export
from appliance.host.home import Home
from appliance.store.database import Store
from tests.support.usage_folder import NOW, open_books


@pytest.fixture(scope="session")
def opened_home(tmp_path_factory, empty_store):
    home = Home(tmp_path_factory.mktemp("opened"))
    shutil.copy(empty_store, home.store)
    with Store(home.store) as store:
        open_books(store)
        export(home, store, NOW)
    return home


@pytest.fixture
def home(tmp_path, opened_home):
    """With the tenant `acme`, exported once. Its path means something to a glob and to SQL."""
    return Home(shutil.copytree(opened_home.root, tmp_path / "it's [a] home"))
