"""A store with requests on several days, and ways to look at its usage folder.

`python -m tests.support.usage_folder HOME STEP` does all the upkeep, and kills itself at that step.
"""

import os
import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from appliance.analytics.export import compact, export
from appliance.analytics.parquet_file import GRACE
from appliance.analytics.pruning import prune
from appliance.analytics.tuning import UsageSettings
from appliance.analytics.views import open_usage
from appliance.host.home import Home
from appliance.store.database import Store
from tests.support.bookkeeping import at, open_tenant, serve, top_up

NOW = at("2031-02-10T12:00")
DAYS = ("2031-01-31", "2031-02-01", "2031-02-10")


def open_books(store):
    open_tenant(store, "2031-01-01")
    top_up(store, "2031-01-01", "1000000")


def serve_days(store, days=DAYS, each=2):
    return [serve(store, f"{day}T10:00") for day in days for _ in range(each)]


def ask(home, sql):
    with closing(open_usage(home.usage)) as db:
        return db.execute(sql).fetchall()


def pack(home, now=NOW):
    """Lets time pass until every file is as small as it gets."""
    for rests in range(1, 6):
        compact(home, now + rests * GRACE)


def keep_up(home, store, now=NOW, **settings):
    while not export(home, store, now):
        pass
    pack(home, now)
    while not prune(home, store, UsageSettings(**settings), now):
        pass


def _die_at(home, fatal_step):
    """A step is a file about to get its name, or a transaction about to be committed."""
    steps = iter(range(1, 10**6))
    replace, write = Path.replace, Store.write

    def step(what):
        if next(steps) == fatal_step:
            print(what, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def dying_replace(draft, target):
        step(target.relative_to(home.usage))
        return replace(draft, target)

    @contextmanager
    def dying_write(store):
        with write(store):
            yield
            step("commit")

    Path.replace, Store.write = dying_replace, dying_write
    with Store(home.store) as store:
        keep_up(home, store)


if __name__ == "__main__":
    _die_at(Home(Path(sys.argv[1])), int(sys.argv[2]))
