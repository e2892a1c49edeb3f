"""What makes a model an embedding model or one with images, before any engine runs."""

import json
from pathlib import Path

import msgspec
import pytest

from appliance.cli.welcome import Welcome, welcome_text
from appliance.errors import Invalid
from appliance.fleet import golden
from appliance.fleet.engine_client import Choice
from appliance.fleet.vllm_command import vllm_command
from appliance.registry.counting import PromptCounter
from appliance.registry.manifest import Images, Profile
from appliance.registry.manifest_files import choose_manifest
from appliance.registry.mirror import mirror_model
from appliance.registry.profile_changes import checked_profile, profile_text
from tests.support.small_models import write_model

PLAIN = Profile(context_length=1000)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENBOOTH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    folder = write_model(tmp_path / "embedder")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 300}')
    list_modules(folder, "1_Pooling")
    return folder


def list_modules(folder, *paths):
    modules = [{"path": path, "type": f"sentence_transformers.models.{path[2:]}"} for path in paths]
    (folder / "modules.json").write_text(json.dumps(modules))


def mirrored(folder, home):
    return mirror_model(choose_manifest(str(folder), home, "cpu", None), lambda _: None)


def flags(folder, profile=PLAIN, **options):
    return vllm_command(Path("vllm"), "m", profile, folder, Path("s"), "gpu", **options)


def test_a_sentence_transformers_folder_is_mirrored_with_its_pooling(folder, home):
    found = mirrored(folder, home)
    assert (found.manifest.task, found.manifest.profile.context_length) == ("embedding", 300)
    assert {"modules.json", "1_Pooling/config.json"} <= set(found.manifest.files)
    # vLLM refuses a link here.
    assert not (found.folder / "1_Pooling/config.json").is_symlink()


@pytest.mark.parametrize(
    ("modules", "said"),
    [((), "how to pool"), (("1_Pooling", "2_Dense"), "lacks 2_Dense/config.json")],
)
def test_a_model_whose_pooling_would_be_guessed_is_refused(folder, home, modules, said):
    list_modules(folder, *modules)
    with pytest.raises(Invalid, match=said):
        mirrored(folder, home)


def test_text_is_lowered_before_counting_where_vllm_lowers_it(folder):
    assert PromptCounter(folder).text("CAT") != PromptCounter(folder).text("cat")
    lowering = '{"max_seq_length": 300, "do_lower_case": true}'
    (folder / "sentence_bert_config.json").write_text(lowering)
    assert PromptCounter(folder).text("CAT") == PromptCounter(folder).text("cat")


def test_an_embedding_engine_pools_and_keeps_no_prefixes(folder):
    found = flags(folder, pooling=True)
    assert {"--runner=pooling", "--no-enable-prefix-caching"} <= set(found)
    assert "--enable-prefix-caching" not in found


def test_no_engine_may_fetch_media(folder):
    assert "--language-model-only" in flags(folder)
    found = flags(folder, checked_profile(PLAIN, {"images.max_tokens_each": 900}))
    assert "--language-model-only" not in found
    assert "--allowed-media-domains=nowhere.invalid" in found
    assert '--limit-mm-per-prompt={"image": 8, "video": 0, "audio": 0}' in found


def test_a_profile_without_images_is_stored_as_earlier_releases_read_it():
    assert b"images" not in msgspec.json.encode(PLAIN)
    seeing = Profile(context_length=1000, images=Images(max_tokens_each=900))
    assert "images.max_tokens_each=900" in profile_text(seeing)
    assert not checked_profile(seeing, {"images": False}).images


@pytest.mark.parametrize(
    ("vector", "agrees"),
    [([0.601, 0.799], True), ([0.8, 0.6], False), ([0.6, 0.8, 0.0], False), ([0.0, 0.0], False)],
)
def test_a_golden_vector_may_differ_only_by_rounding(vector, agrees):
    recorded, answer = (golden.steps_of(Choice("", vector=v)) for v in ([0.6, 0.8], vector))
    assert golden.agrees(recorded, answer) is agrees


@pytest.mark.parametrize(("models", "route"), [(["e"], "embeddings"), (["e", "c"], "chat")])
def test_the_welcome_shows_a_call_that_its_model_can_answer(models, route):
    about = {"url": "", "home": "", "device": "cpu", "gpus": 0, "currency": "USD", "key": "sk-"}
    text = welcome_text(Welcome(models=models, embedding_models=["e"], **about), default_home=True)
    assert f"/v1/{route}" in text
    assert f'model="{models[-1]}"' in text
