from decimal import Decimal

import pytest
from msgspec import structs

from appliance.errors import Conflict, Invalid, NotFound
from appliance.host.engine_environments import pinned_versions
from appliance.registry.catalog import register_model
from appliance.registry.derived_manifest import DEFAULT_PRICE
from appliance.registry.manifest import Source
from appliance.registry.manifest_files import CPU_DEFAULT, choose_manifest, known_manifests
from appliance.registry.model_folder import ModelConfig
from tests.support.shared_data import ROOT, shared
from tests.support.small_models import model_files, write_model

MIB = 2**20
MINE = """\
name = "mine"
[source]
repo = "lab/m"
[price]
input = 1.10
cached = 0.26
output = 4.40
[profile]
context_length = 4096
"""


def on_cpu(name, home):
    return choose_manifest(name and str(name), home, "cpu", None)


def put(home, text, name="mine.toml"):
    home.models.mkdir(exist_ok=True)
    (home.models / name).write_text(text)
    return home.models / name


def test_shipped_manifests_can_be_served_and_sold(home):
    for manifest in known_manifests(home).values():
        assert manifest.engine_version in pinned_versions()
        assert 0 < manifest.price.cached < manifest.price.input
        assert manifest.licence
        assert manifest.name in (ROOT / "docs/models.md").read_text()


def test_the_manifest_in_the_docs_is_valid(home):
    example = (ROOT / "docs/models.md").read_text().split("```toml")[1].split("```")[0]
    assert choose_manifest(str(put(home, example)), home, "gpu", None).profile.tensor_parallel == 2


@pytest.mark.parametrize(
    ("mebibytes", "model"),
    [
        (81_559, "Qwen/Qwen3-14B"),
        (46_068, "Qwen/Qwen3-14B"),
        (23_028, "Qwen/Qwen3-8B"),
        (15_360, "Qwen/Qwen3-4B"),
        (8_188, "Qwen/Qwen3-1.7B"),
        (4_096, CPU_DEFAULT),
    ],
)
def test_the_default_suits_the_smallest_gpu(home, mebibytes, model):
    assert choose_manifest(None, home, "gpu", mebibytes * MIB).name == model


def test_the_operators_manifests_are_found_by_name_and_replace_shipped_ones(home):
    assert on_cpu(None, home).profile.context_length == 2048
    put(home, MINE)
    put(home, MINE.replace("mine", CPU_DEFAULT), "other.toml")
    put(home, "\0", "._mine.toml")
    assert on_cpu("MINE", home).price.input == Decimal("1.10")
    assert on_cpu(None, home).profile.context_length == 4096
    put(home, MINE, "twin.toml")
    with pytest.raises(Conflict, match="both define mine"):
        on_cpu("mine", home)


def test_a_folder_in_a_manifest_is_relative_to_the_manifest(home):
    path = put(home, MINE.replace('repo = "lab/m"', 'folder = "../w"'))
    assert on_cpu(path, home).source == Source(folder=str(home.root.resolve() / "w"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"mine"', '"--flag"', "line 1: name must start with a letter"),
        ('repo = "lab/m"', "", "needs a repo or a folder"),
        ('repo = "lab/m"', 'repo = "a/b"\nfolder = "c"', "line 2: .* but not both"),
        ("4.40", "-1", "line 7: .* output must be 0 or more"),
        ("4.40", "0.0000000001", "line 7: .* at most nine decimals"),
        ("4.40", '"NaN"', "line 7: .* not an amount"),
        ("0.26", "2", "line 6: .* cached must not be more than input"),
        ("[source]", 'capabilities = ["tools"]\n[source]', "needs tool_parser"),
        ("[source]", 'capabilities = ["tool"]\n[source]', "line 2: .* Did you mean 'tools'"),
        (
            "[source]",
            'chat_template_kwargs = ["chat_template"]\n[source]',
            "line 2: .* cannot list",
        ),
        ("4096", '4096\ntool_parser = "Hermes"', "line 10: .* in lower case"),
        ("4096", '4096\nkv_dtype = "pf8"', "line 10: .* Did you mean 'fp8'"),
        ("4096", "4096\n[profile.lora]\nmax_rnak = 8", "line 11: .* Did you mean 'max_rank'"),
        ("4096", '4096\n[files]\n"config.json" = "abc"', "line 10: .* 64 hex"),
        ("4096", f'4096\n[files]\n"../up" = "{"a" * 64}"', "line 10: .* not a plain file name"),
        ("[source]", 'task = "embedding"\ncapabilities = ["schemas"]\n[source]', "cannot have"),
        ("4096", "4096\ntensor_parallel = 2", "span 2 GPUs, and none was found"),
    ],
)
def test_a_faulty_manifest_is_refused(home, old, new, said):
    with pytest.raises(Invalid, match=said):
        on_cpu(put(home, MINE.replace(old, new)), home)


def test_a_hub_model_gets_a_manifest_without_its_weights_being_fetched(home, hub):
    commit = hub.publish("lab/m", model_files())
    manifest = on_cpu("lab/m", home)
    assert manifest.source == Source(repo="lab/m", revision=commit)
    assert (manifest.licence, manifest.price) == ("mit", DEFAULT_PRICE)
    assert (manifest.profile.context_length, manifest.capabilities) == (4096, ("schemas",))
    assert hub.downloads("model.safetensors") == []
    hub.status = 503
    assert on_cpu("https://hub.example/lab/m/tree/main", home) == manifest


@pytest.mark.parametrize("typed", ["qwen3-8b", "Qwen/Qwen3-8", "Qwen/Qwen3 8B"])
def test_a_near_name_is_suggested(home, hub, typed):
    with pytest.raises(NotFound, match=r"Did you mean 'Qwen/Qwen3-8B'\?"):
        on_cpu(typed, home)


@pytest.mark.parametrize("typed", ["", "./absent", "absent.toml", "~nobody-here/m.toml", "x" * 300])
def test_a_name_that_is_nothing(home, typed):
    with pytest.raises(NotFound):
        choose_manifest(typed, home, "cpu", None)


def test_a_folder_is_named_without_its_path(home, tmp_path):
    assert on_cpu(write_model(tmp_path / "my model (v2)"), home).name == "my-model-v2"
    assert on_cpu(write_model(tmp_path / "models--lab--m/snapshots/0a1b"), home).name == "lab/m"


def test_a_derived_context_shrinks_to_fit_the_gpu(home, tmp_path):
    folder = str(write_model(tmp_path / "m"))
    assert choose_manifest(folder, home, "gpu", 80 * 10**9).profile.context_length == 32_768
    assert choose_manifest(folder, home, "gpu", 4 * 10**9).profile.context_length == 4096
    assert choose_manifest(folder, home, "gpu", 4_200_000_000).profile.context_length == 8192
    with pytest.raises(Invalid, match=r"too much for a GPU of 2\.0 GB"):
        choose_manifest(folder, home, "gpu", 2 * 10**9)


def test_parsers_are_derived_only_from_what_the_template_shows(home, tmp_path):
    json_calls = '<tool_call>{"name": 1, "arguments": 2}{{ enable_thinking }}'
    profile = on_cpu(write_model(tmp_path / "a", json_calls, model_type="qwen3"), home).profile
    assert (profile.tool_parser, profile.reasoning_parser) == ("hermes", "qwen3")
    profile = on_cpu(write_model(tmp_path / "b", "<tool_call><function=f>"), home).profile
    assert (profile.tool_parser, profile.reasoning_parser) == (None, None)


def test_a_model_that_does_not_generate_is_refused(home, tmp_path):
    with pytest.raises(Invalid, match=r"does not generate text \(BertModel\)"):
        on_cpu(write_model(tmp_path / "m", architectures=["BertModel"]), home)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("Qwen--Qwen3-32B", 262_144),
        ("meta-llama--Meta-Llama-3.1-8B", 131_072),
        ("deepseek-ai--DeepSeek-V3", 70_272),
    ],
)
def test_kv_bytes_of_published_configs(tmp_path, model, size):
    (tmp_path / "config.json").symlink_to(shared(f"model-configs/{model}.json"))
    assert ModelConfig(tmp_path).kv_bytes_per_token == size


def states(store):
    return store.execute("SELECT version, state FROM models ORDER BY id").fetchall()


def test_registering_again_writes_nothing(home, store):
    manifest = on_cpu(None, home)
    first = register_model(store, manifest, "a", home.root, 1)
    revision = store.revision()
    assert register_model(store, manifest, "a", home.root, 2) == first
    assert store.revision() == revision


def test_a_name_has_one_live_version(home, store):
    manifest = on_cpu(None, home)
    register_model(store, structs.replace(manifest, name="other"), "x", home.root, 1)
    first = register_model(store, manifest, "a", home.root, 1)
    register_model(store, manifest, "b", home.root, 2)
    assert states(store) == [("x", "live"), ("a", "retired"), ("b", "live")]
    assert register_model(store, manifest, "a", home.root, 3) == first
    assert states(store) == [("x", "live"), ("a", "live"), ("b", "retired")]


def test_kv_bytes_are_the_plans_where_heads_share_one_key(tmp_path):
    config = '{"n_layer": 12, "n_head": 16, "n_embd": 1024, "multi_query": true}'
    (tmp_path / "config.json").write_text(config)
    assert ModelConfig(tmp_path).kv_bytes_per_token == 2 * 12 * 64 * 2
