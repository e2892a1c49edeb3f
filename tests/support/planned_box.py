"""A box in miniature that carries out the planner's plans and checks each one as it does."""

from collections import Counter

from msgspec import structs

from appliance.admission.load import PoolLoad
from appliance.clock import SECOND
from appliance.fleet.plan_types import BoxView, EngineFacts, GpuFacts, PoolFacts
from appliance.fleet.planner import Planner
from appliance.fleet.scaling_tuning import ScalingSettings

GB = 10**9
PER_REPLICA = 17


def gpus(*domains, gpu_class="H100", gb=80, first=0):
    """`gpus(4, 4)` is two NVLink domains of four."""
    sizes = [(domain, first + domain) for domain, size in enumerate(domains) for _ in range(size)]
    return [
        GpuFacts(
            uuid=f"g{index}", index=index, gpu_class=gpu_class, memory_bytes=gb * GB, domain=domain
        )
        for index, (_, domain) in enumerate(sizes, first)
    ]


def pool(name, least=0, most=8, **facts):
    return {"name": name, "min_replicas": least, "max_replicas": most, "slots": 20, **facts}


class PlannedBox:
    """Demand is a number of clients a pool, each of whom always has one request open."""

    def __init__(self, box_gpus, *pools, start_seconds=20, drain_seconds=10, **settings):
        self.gpus = {gpu.uuid: gpu for gpu in box_gpus}
        self.pools = {}
        for facts in pools:
            self.add_pool(facts)
        self.planner = Planner(ScalingSettings(**settings))
        self.now = 0.0
        self.epoch = 0
        self.gateway_up = True
        self.clients = Counter()
        self.arrivals = Counter()
        self.batch_lines = Counter()
        self.engines = {}
        self.started, self.drained, self.events = [], [], []
        self.fewest_ready = {}
        self.plan = None
        self._delays = {"starting": start_seconds, "draining": drain_seconds}
        self._since = {}

    def add_pool(self, facts):
        self.pools[facts["name"]] = PoolFacts(id=len(self.pools) + 1, **facts)

    def set_pool(self, name, **changes):
        self.pools[name] = structs.replace(self.pools[name], **changes)

    def set_gpu(self, index, availability):
        uuid = f"g{index}"
        self.gpus[uuid] = structs.replace(self.gpus[uuid], availability=availability)

    def set_engine(self, engine_id, **changes):
        self.engines[engine_id] = structs.replace(self.engines[engine_id], **changes)
        if "state" in changes:
            self._since[engine_id] = self.now

    def put(self, name, *indexes, state="ready"):
        engine_id = len(self._since) + 1
        self._since[engine_id] = self.now
        self.engines[engine_id] = EngineFacts(
            id=engine_id,
            pool_id=self.pools[name].id,
            state=state,
            gpus=tuple(f"g{index}" for index in indexes),
        )
        return engine_id

    def need(self, **replicas):
        for name, count in replicas.items():
            self.clients[name] = round(count * PER_REPLICA)

    def ready(self, name):
        """The GPU indexes of each ready engine."""
        return sorted(
            [int(uuid[1:]) for uuid in engine.gpus]
            for engine in self.engines.values()
            if engine.pool_id == self.pools[name].id and engine.state == "ready"
        )

    def sizes(self):
        return {name: len(self.ready(name)) for name in self.pools}

    def of(self, name):
        return self.plan.pools[self.pools[name].id]

    def run(self, seconds, step=5.0):
        for _ in range(round(seconds / step)):
            self.tick()
            self.now += step
        return self

    def tick(self):
        for engine in list(self.engines.values()):
            if self.now - self._since[engine.id] < self._delays.get(engine.state, float("inf")):
                continue
            if engine.state == "starting":
                self.set_engine(engine.id, state="ready")
            else:
                del self.engines[engine.id]
        view = BoxView(
            at=self.epoch + round(self.now * SECOND),
            gpus=tuple(self.gpus.values()),
            pools=tuple(self._loaded(facts) for facts in self.pools.values()),
            engines=tuple(self.engines.values()),
        )
        self.plan = self.planner.plan(self.now, view)
        self.events += [decision.message for decision in self.plan.decisions]
        for start in self.plan.starts:
            facts = next(facts for facts in view.pools if facts.id == start.pool_id)
            self._check(facts, [self.gpus[uuid] for uuid in start.gpus])
            self.put(facts.name, *(int(uuid[1:]) for uuid in start.gpus), state="starting")
            self.started.append((facts.name, start.reason))
        for drain in self.plan.drains:
            assert self.engines[drain.engine_id].state != "draining"
            self.set_engine(drain.engine_id, state="draining")
            self.drained.append((drain.engine_id, drain.reason))
        for name, size in self.sizes().items():
            self.fewest_ready[name] = min(size, self.fewest_ready.get(name, size))
        return self.plan

    def _loaded(self, facts):
        slots = facts.slots * len(self.ready(facts.name))
        clients = self.clients[facts.name]
        load = PoolLoad(
            running=min(clients, slots),
            waiting=max(0, clients - slots),
            slots=slots,
            arrivals=self.arrivals[facts.name],
            shed=0,
            service_seconds=5.0,
            kv_use=None,
            batch_waiting=self.batch_lines[facts.name],
        )
        return structs.replace(facts, loads={"desk": load} if self.gateway_up else {})

    def _check(self, facts, chosen):
        held = {uuid for engine in self.engines.values() for uuid in engine.gpus}
        assert not held & {gpu.uuid for gpu in chosen}, "a GPU would hold two engines"
        assert len({gpu.uuid for gpu in chosen}) == facts.gpus_per_engine
        assert facts.allow_pcie or len({gpu.domain for gpu in chosen}) <= 1, "straddles a domain"
        assert len({gpu.gpu_class for gpu in chosen}) <= 1, "spans two models of GPU"
        assert not facts.hold
        assert not facts.failed
        for gpu in chosen:
            assert gpu.availability == "free"
            assert facts.gpu_class in (None, gpu.gpu_class)
            assert gpu.memory_bytes >= facts.min_gpu_bytes
