"""Which of the unfinished batches run, when there are more of them than places."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

from appliance import clock
from appliance.batches.tuning import BatchSettings
from appliance.gateway.batches import runner
from bench.desk_rig import Rig

_BATCH = """INSERT INTO batches (id, tenant_id, key_id, endpoint, input_file_id, created_at,
    expires_at) VALUES (?, ?, '', '', '', 0, ?)"""


def test_tenants_with_many_batches_leave_places_for_later_tenants(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    monkeypatch.setattr(runner, "tidy", Mock())
    monkeypatch.setattr(runner, "BatchRun", lambda *_: SimpleNamespace(run=asyncio.Event().wait))
    worker = Mock(home=Mock(store=rig.path), settings=Mock(batches=BatchSettings()))

    async def running_by_tenant():
        batches = runner.Runner(worker)
        for tenant in range(1, 13):
            rig.tenant(f"tenant-{tenant}", "1")
            with rig.store.write():
                for number in range(5):
                    expires = clock.now() + clock.DAY
                    rig.store.execute(_BATCH, [f"{tenant}/{number}", tenant, expires])
            batches._start(batches._look())
        return Counter(int(name.partition("/")[0]) for name in batches._runs)

    assert asyncio.run(running_by_tenant()) == {1: 4, 2: 4, **dict.fromkeys(range(3, 11), 1)}
    rig.close()
