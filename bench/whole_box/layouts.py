"""The boxes that runs begin with: GPUs, models, pools, tenants and keys. Each is built once."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from appliance.billing.price_changes import seed_list_price
from appliance.fleet.gpu_facts import Gpu
from appliance.fleet.pool_changes import add_pool, change_pool
from appliance.fleet.pool_orders import NewPool, PoolChange
from appliance.fleet.pools import declare_pools
from appliance.host.home import Home
from appliance.registry.catalog import register_model
from appliance.registry.manifest import ListPrice, Manifest, Profile, Source
from appliance.registry.versions import NewVersion, add_version, go_live
from appliance.store.database import Store
from appliance.store.migrations import migrate
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, add_key
from appliance.tenants.reservations import Reservation, reserve
from appliance.tenants.tenants import NewTenant, add_tenant
from bench.whole_box.disk import Disk
from bench.whole_box.seams import joined, store_seams
from bench.whole_box.world import World

LAYOUTS = 50
CHAT, SIDE = MODELS = ("chat", "side")
VERSIONS = ("v1", "v2", "v3")
# Nano-units a million tokens: input, cached input, output. Odd, so that costs need rounding.
LIST_RATES = (1_400_000_700, 260_000_300, 4_400_000_500)
# About what one request costs.
TYPICAL_NANO = 1_000_000
_FOLDER = Path("/simulated")


@dataclass(frozen=True)
class Customer:
    id: int
    terms: NewTenant
    first_key: str
    key_limit_nano: int | None


@dataclass
class Layout:
    gpus: list[Gpu]
    customers: list[Customer] = field(default_factory=list)
    # Of the model `CHAT`, by name.
    version_ids: dict[str, int] = field(default_factory=dict)
    # Of each model's shared pool.
    minimums: dict[str, int] = field(default_factory=dict)
    image: bytes = b""


@contextmanager
def empty_home() -> Iterator[Home]:
    """The product looks for the store's file and for desks' locks. They stay empty."""
    with TemporaryDirectory(prefix="whole-box-") as folder:
        home = Home(Path(folder))
        home.store.touch()
        home.run.mkdir()
        yield home


@cache
def layout(number: int) -> Layout:
    world = World(number)
    disk, domains = Disk(world, _migrated()), world.dice.choice([(3,), (4,), (4,), (2, 2), (4, 2)])
    places = [domain for domain, size in enumerate(domains) for _ in range(size)]
    made = Layout([_gpu(index, domain) for index, domain in enumerate(places)])
    with empty_home() as home, joined(store_seams(world, disk)), closing(disk.raw):
        store, act = Store(home.store), Act("operator", world.wall())
        _add_models(world, store, act, made)
        _add_customers(world, store, act, made)
        made.image = disk.raw.serialize()
    return made


@cache
def _migrated() -> bytes:
    with empty_home() as home:
        migrate(home.store)
        with closing(sqlite3.connect(home.store)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
            return connection.serialize()


def _gpu(index: int, domain: int) -> Gpu:
    return Gpu(
        uuid=f"GPU-{index}",
        index=index,
        name="Simulated",
        memory_bytes=80 * 2**30,
        domain=domain,
        simulated=True,
    )


def _manifest(world: World, name: str, width: int = 1) -> Manifest:
    rates = [Decimal(rate) / 10**9 for rate in LIST_RATES]
    slots = world.dice.choice([2, 3, 6])
    return Manifest(
        name=name,
        engine="simulator",
        source=Source(),
        price=ListPrice(input=rates[0], cached=rates[1], output=rates[2]),
        profile=Profile(context_length=4096, max_sequences=slots, tensor_parallel=width),
    )


def _add_models(world: World, store: Store, act: Act, made: Layout) -> None:
    width = world.dice.choice([1, 2]) if len(made.gpus) > 3 else 1
    manifests = [_manifest(world, CHAT), _manifest(world, SIDE, width)]
    champions = [register_model(store, each, "v1", _FOLDER, act.at) for each in manifests]
    for manifest in manifests:
        seed_list_price(store, manifest, act.at)
    declare_pools(store, champions, "simulated", made.gpus, act.at)
    made.version_ids["v1"] = champions[0]
    for version in VERSIONS[1:]:
        new = NewVersion(manifest=_manifest(world, CHAT), folder=str(_FOLDER), version=version)
        made.version_ids[version] = add_version(store, act, new).id
        go_live(store, act, made.version_ids[version], override_reason="simulated")
    made.minimums = {CHAT: world.dice.choice([1, 2]), SIDE: world.dice.choice([0, 0, 1])}
    for name, least in made.minimums.items():
        change_pool(store, act, name, PoolChange(min_replicas=least))


def _add_customers(world: World, store: Store, act: Act, made: Layout) -> None:
    # Room is left for an engine of `SIDE`, which may take two GPUs.
    has_dedicated = len(made.gpus) - made.minimums[CHAT] > 2 and world.chance(0.6)
    everyone = [
        NewTenant(name="plain", weight=world.dice.choice([0.5, 1, 4])),
        NewTenant(name="capped", streams=2, rpm=world.dice.choice([30, 600]), tpm=60_000),
        NewTenant(name="thrifty", budget_nano=4 * TYPICAL_NANO, credit_line_nano=TYPICAL_NANO),
        NewTenant(name="reserved", tier="reserved", early_429=world.chance(0.3)),
        *([NewTenant(name="dedicated", tier="dedicated")] if has_dedicated else []),
    ]
    for terms in everyone:
        tenant = add_tenant(store, act, terms)
        limit = 5 * TYPICAL_NANO if world.chance(0.25) else None
        key = add_key(store, act, terms.name, KeyTerms(spend_limit_nano=limit))
        made.customers.append(Customer(tenant.id, terms, key.id, limit))
    if world.chance(0.5):
        reserve(store, act, "reserved", Reservation(pool=CHAT, slots=1))
    if has_dedicated:
        add_pool(store, act, NewPool(model=CHAT, tenant="dedicated", max_replicas=1))
