"""A tenant's LoRA adapter, from its files to its answers."""

import os
import signal

import pytest

from appliance.controller.adapter_loop import _TO_LOAD
from appliance.errors import Invalid
from appliance.fleet.pool_changes import add_pool
from appliance.fleet.pool_orders import NewPool
from appliance.registry.adapters import files
from appliance.registry.adapters.fitting import checked_rank
from appliance.registry.manifest_files import CPU_DEFAULT, choose_manifest
from appliance.registry.version_rows import Version
from tests.support.accounts import new_tenant
from tests.support.adapter_files import MODULE, write_adapter, write_tensors
from tests.support.box import Box, events
from tests.support.rollout_rig import MODEL, Rig
from tests.support.waiting import wait_for

PROMPT = "Tell me about the green river. " * 20


@pytest.fixture
def base(tmp_path, home):
    (tmp_path / "base").mkdir()
    write_tensors(tmp_path / "base" / "model.safetensors", {f"{MODULE}.weight": (16, 16)})
    unset = dict.fromkeys(Version.__struct_fields__)
    manifest = choose_manifest(None, home, "cpu", None)
    named = {"name": CPU_DEFAULT, "version": "1", "manifest": manifest, "folder": tmp_path / "base"}
    return Version(**unset | named)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"width": 32}, "trained on another model"),
        ({"module": "model.layers.9.self_attn.q_proj"}, "does not have"),
        ({"base": "Qwen/Qwen3-8B"}, "--any-base-name"),
        ({"use_dora": True}, "use_dora"),
        ({"alora_invocation_tokens": [7]}, "alora_invocation_tokens"),
        ({"bias": "all"}, "sets bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "Save it as plain LoRA"),
        ({"peft_type": "IA3"}, "not describe a LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, base, change, complaint):
    folder = write_adapter(tmp_path / "lora", **{"base": CPU_DEFAULT, "width": 16, **change})
    with pytest.raises(Invalid, match=complaint):
        checked_rank(folder, base, any_base_name=False)


def test_harmless_options_fit_and_a_config_without_its_alpha_does_not(tmp_path, base):
    usual = {"bias": "none", "init_lora_weights": "Gaussian", "alora_invocation_tokens": None}
    folder = write_adapter(tmp_path / "lora", CPU_DEFAULT, width=16, **usual)
    assert checked_rank(folder, base, any_base_name=False) == 8
    (folder / files.CONFIG).write_text('{"r": 8, "target_modules": ["q_proj"]}')
    with pytest.raises(Invalid, match="has no lora_alpha"):
        checked_rank(folder, base, any_base_name=True)


def test_the_rank_is_read_from_the_tensors_and_a_cut_file_is_refused(tmp_path, base):
    folder = write_adapter(tmp_path / "lora", "/data/other", rank=32, width=16, r=8)
    assert checked_rank(folder, base, any_base_name=True) == 32
    os.truncate(folder / files.WEIGHTS, 1000)
    with pytest.raises(Invalid, match="cut short"):
        checked_rank(folder, base, any_base_name=True)


def test_a_pickle_and_a_wrong_digest_are_refused_and_leave_nothing(tmp_path, home):
    folder = write_adapter(tmp_path / "lora", CPU_DEFAULT, width=16)
    with pytest.raises(Invalid, match="not the one given"):
        files.keep_copy(home, folder, "0" * 64)
    (folder / files.WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(Invalid, match="pickle"):
        files.keep_copy(home, folder)
    assert [*files.kept_folder(home, "").iterdir()] == []


def set_lora(box, value):
    box.cli("pool", "set", box.model, "--profile", f"lora={value}", "--allow-downtime")
    current = """SELECT 1 FROM pools WHERE enabled AND (SELECT count(*) FROM engines
                 WHERE pool_id = pools.id AND state = 'ready' AND generation = pools.generation)"""
    wait_for(lambda: box.query(current) and len(box.engines()) == 1, "the new profile", 600)


@pytest.fixture(scope="module")
def lora_box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("lora"), "--simulate", 1) as box:
        set_lora(box, "true")
        yield box


@pytest.fixture
def real_lora_box(real_box):
    set_lora(real_box, "true")
    return real_box


def add(box, tenant, folder, name="mine"):
    return box.cli("adapter", "add", tenant.name, name, folder, "--model", box.model)


def ask(tenant, model):
    response = tenant.chat(PROMPT, model=model, temperature=0, logprobs=True)
    assert response.is_success, response.text
    answer = response.json()
    assert answer["model"] == model
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"][0]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "which",
    [
        pytest.param("lora_box", marks=pytest.mark.slow),
        pytest.param("real_lora_box", marks=pytest.mark.vllm),
    ],
)
def test_an_adapter_has_a_cache_of_its_own_and_survives_a_restart(request, tmp_path, which):
    box = request.getfixturevalue(which)
    owner, twin, stranger = box.tenant(), box.tenant(), box.tenant()
    folder = write_adapter(tmp_path / "lora", box.model)
    unknown = stranger.chat(model="mine").json()["error"]
    for tenant in (owner, twin):
        add(box, tenant, folder)

    _, plain = ask(owner, box.model)
    cached, adapted = ask(owner, "mine")
    assert cached == 0 < ask(owner, "mine")[0]
    assert ask(twin, "mine")[0] == 0
    if box.model != "sim-chat":
        assert adapted["logprobs"] != plain["logprobs"]
    first, second, _ = owner.records()
    assert (second["model"], second["price_id"]) == (box.model, first["price_id"])
    assert second["adapter_id"]

    refused = stranger.chat(model="mine").json()["error"]
    assert {**refused, "request_id": None} == {**unknown, "request_id": None}
    assert stranger.chat(model=f"adapter-{second['adapter_id']}").status_code == 404
    for tenant, listed in ((owner, True), (stranger, False)):
        assert (
            "mine" in [card["id"] for card in tenant.get("/v1/models").json()["data"]]
        ) == listed

    [old] = box.engines()
    os.kill(old["pid"], signal.SIGKILL)
    wait_for(lambda: [e for e in box.engines() if e["id"] != old["id"]], "a new engine", 600)
    assert ask(owner, "mine")[1]["message"] == adapted["message"]
    for tenant in (owner, twin):
        box.admin("DELETE", f"/adapters/{tenant.name}/mine")
    held = "SELECT 1 FROM engine_adapters WHERE engine_id = ?"
    wait_for(lambda: not box.query(held, box.engines()[0]["id"]), "them to be unloaded")


@pytest.mark.slow
def test_limits_a_changed_file_and_removal(lora_box, tmp_path):
    box, tenant = lora_box, lora_box.tenant()
    wide = write_adapter(tmp_path / "wide", box.model, rank=64, width=16)
    done = box.run("adapter", "add", tenant.name, "wide", wide, "--model", box.model)
    assert (done.returncode, "has rank 64" in done.stderr) == (1, True)

    folder = write_adapter(tmp_path / "lora", box.model, width=16)
    kept = files.kept_folder(box.home, add(box, tenant, folder)["digest"])
    ask(tenant, "mine")
    damaged = bytearray((kept / files.WEIGHTS).read_bytes())
    damaged[-1] ^= 1
    (kept / files.WEIGHTS).write_bytes(damaged)
    os.kill(box.engines()[0]["pid"], signal.SIGKILL)
    listed = lambda: box.admin("GET", "/adapters")[-1]  # noqa: E731
    assert "have changed" in wait_for(lambda: listed()["problem"], "the change to be found")
    wait_for(box.engines, "a new engine")
    assert listed()["engines"] == 0
    # No engine holds it, so the request waits, and is not sent to one that lacks it.
    waited = tenant.chat(model="mine", headers={"x-request-timeout": "0.5"})
    assert waited.status_code in (503, 504)
    assert tenant.records()[-1]["engine_id"] is None
    add(box, tenant, folder)

    box.inject(pause_after_tokens=2)
    with tenant.stream(model="mine") as running:
        box.cli("adapter", "remove", tenant.name, "mine")
        assert tenant.chat(model="mine").status_code == 404
        assert kept.exists()
        box.reset_faults()
        assert [*events(running)][-1] == "[DONE]"
    wait_for(lambda: not kept.exists(), "its files to be deleted")
    box.assert_books_balance()


def test_a_tenant_with_its_own_pool_has_its_adapter_in_no_shared_engine(home, store):
    rig, tenant = Rig(home, store, least=1), new_tenant(store)
    store.insert(
        "adapters", tenant_id=tenant.id, name="m", model_id=rig.v1, digest="0", rank=8, created_at=0
    )

    def pools_to_load():
        rig.obey()
        store.execute("UPDATE engines SET generation = ?", [rig.pool().generation])
        loads = f"SELECT pool_id FROM ({_TO_LOAD}) JOIN engines ON id = engine_id"
        return store.execute(loads).fetchall()

    assert pools_to_load() == [(rig.pool().id,)]
    own = add_pool(store, rig.act, NewPool(model=MODEL, tenant=tenant.name))
    assert pools_to_load() == [(own.id,)]
