"""`/v1/embeddings`, on the simulator and on real vLLM with MiniLM."""

import base64
import json
import struct
import subprocess

import openai
import pytest

from appliance.fleet.golden import cosine
from appliance.host.home import Home
from appliance.registry.manifest_files import choose_manifest
from appliance.registry.weights import HubUnreachable, ensure_weights
from tests.support.box import TOKENBOOTH, Box
from tests.support.shared_data import shared

pytestmark = pytest.mark.slow

MINI = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The cat is in the garden.", "A cat is in the garden.", "Paris has money and power"]


@pytest.fixture(scope="module")
def mini_box(tmp_path_factory):
    try:
        manifest = choose_manifest(MINI, Home(tmp_path_factory.mktemp("empty")), "cpu", None)
        ensure_weights(manifest, lambda _: None)
    except HubUnreachable as error:
        pytest.skip(f"REAL EMBEDDINGS WERE NOT TESTED: the model cannot be downloaded: {error}")
    with Box(tmp_path_factory.mktemp("mini"), MINI, start_seconds=1800) as box:
        yield box


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """Not the shared one, since a version is added to it."""
    settings = "[gateway]\nworkers = 1\n"
    with Box(tmp_path_factory.mktemp("embed"), "--simulate", 4, settings=settings) as box:
        yield box


class Embedder:
    def __init__(self, box, model, **terms):
        self.box, self.model, self.tenant = box, model, box.tenant(**terms)

    def __call__(self, given, **fields):
        return self.tenant.post("/v1/embeddings", {"model": self.model, "input": given, **fields})

    def refusal(self, given, **fields):
        answer = self(given, **fields)
        assert answer.status_code == 400, answer.text
        return answer.json()["error"]

    def context(self):
        return self.tenant.get(f"/v1/models/{self.model}").json()["context_length"]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.vllm)])
def embed(request):
    if request.param == "real":
        return Embedder(request.getfixturevalue("mini_box"), MINI)
    return Embedder(request.getfixturevalue("box"), "sim-embed")


def unpacked(text):
    packed = base64.b64decode(text)
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def test_floats_and_base64_are_the_same_vector(embed):
    [floats] = embed(TEXTS[0]).json()["data"]
    [packed] = embed(TEXTS[0], encoding_format="base64").json()["data"]
    assert len(floats["embedding"]) == 384
    assert unpacked(packed["embedding"]) == pytest.approx(floats["embedding"], abs=1e-5)
    assert sum(value**2 for value in floats["embedding"]) == pytest.approx(1, abs=1e-3)


def test_openais_library_gets_a_list_in_order(embed):
    answer = embed.tenant.openai().embeddings.create(model=embed.model, input=TEXTS)
    assert (answer.model, [each.index for each in answer.data]) == (embed.model, [0, 1, 2])
    first, alike, other = (each.embedding for each in answer.data)
    assert cosine(first, alike) > cosine(first, other) + 0.2
    assert cosine(other, embed(TEXTS[2]).json()["data"][0]["embedding"]) > 0.9999


def test_input_alone_is_billed_and_never_as_cached(embed):
    each = [embed(text * 5).json()["usage"]["prompt_tokens"] for text in TEXTS]
    answer = embed([text * 5 for text in TEXTS])
    usage, record = answer.json()["usage"], embed.tenant.records()[-1]
    rate = 10 if embed.model == MINI else 20
    assert usage["prompt_tokens"] == usage["total_tokens"] == record["prompt_tokens"] == sum(each)
    assert usage["cost_nano"] == record["cost_nano"] == rate * sum(each)
    assert (record["cached_tokens"], record["completion_tokens"]) == (0, 0)
    embed.box.assert_books_balance()


def test_a_list_may_be_longer_than_an_engine_has_slots(embed):
    answer = embed([f"Line {number}" for number in range(200)], encoding_format="base64")
    assert [each["index"] for each in answer.json()["data"]] == [*range(200)]


def test_token_ids_need_the_tenants_term(embed):
    assert "check_embedding_ctx_length=False" in embed.refusal([[300, 301]])["message"]
    allowed = Embedder(embed.box, embed.model, embed_token_ids=True)
    assert allowed([[300, 301], [302]]).json()["usage"]["prompt_tokens"] == 3
    assert allowed([300, 301]).json()["usage"]["prompt_tokens"] == 2
    assert "vocabulary" in allowed.refusal([10**6])["message"]


def test_our_count_finds_the_exact_end_of_the_context(embed):
    context, overhead = embed.context(), embed(" cat").json()["usage"]["prompt_tokens"] - 1
    fitting = " cat" * (context - overhead)
    assert embed(fitting).json()["usage"]["prompt_tokens"] == context
    error = embed.refusal(["Short.", fitting + " cat"])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert len(embed.tenant.records()) == 2


@pytest.mark.parametrize("given", ["", [], [""], ["a", 1]])
def test_empty_or_mixed_input_is_refused(embed, given):
    assert embed.refusal(given)["param"] == "input"


def test_a_model_of_fixed_width_refuses_dimensions_at_no_charge(embed):
    assert "dimensions" in embed.refusal("A cat.", dimensions=8)["message"]
    assert not any(record["cost_nano"] for record in embed.tenant.records())


def test_chat_is_refused_on_an_embedding_model(embed):
    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        embed.tenant.openai().chat.completions.create(**embed.tenant.body(model=embed.model))


def test_embeddings_are_refused_on_a_chat_model(box):
    assert Embedder(box, "sim-chat").refusal("A cat.")["code"] == "unsupported_feature"


def test_the_simulated_box_keeps_chat_first_and_twice(box):
    assert box.welcome["models"] == ["sim-chat", "sim-embed"]
    minima = {
        pool["name"]: pool["min_replicas"] for pool in box.query("SELECT * FROM pools LIMIT 2")
    }
    assert minima == {"sim-chat": 2, "sim-embed": 1}


@pytest.mark.vllm
def test_the_mirror_keeps_the_publishers_pooling(mini_box):
    """Without the files that say `mean`, vLLM would take the first token's state instead."""
    capture = shared("vllm-captures/embeddings.response").read_text()
    expected = unpacked(capture.partition('"embedding":"')[2].partition('"')[0])
    [found] = Embedder(mini_box, MINI)("A cat sits.").json()["data"]
    assert cosine(found["embedding"], expected) > 0.9999


@pytest.mark.timeout(1800)
def test_an_embedding_model_passes_the_gate(embed):
    box, label = embed.box, f"{embed.model}@gated"
    licence = ["--accept-licence"] * (embed.model == MINI)
    box.cli("model", "add", embed.model, "--version=gated", "--profile=max_sequences=4", *licence)
    try:
        command = [*TOKENBOOTH, "--home", box.home.root, "model", "gate", label, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        checks = json.loads(done.stdout)["checks"]
        passed = {found["check"] for found in checks if found["outcome"] == "passed"}
        assert passed >= {"launch", "salt", "prompt count", "metric names", "capacity", "price"}
    finally:
        box.admin("POST", "/model/retire", {"model": label, "force": True})
