"""The typed profile: changing it, and the flags that it becomes."""

import json
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from appliance.errors import Invalid
from appliance.fleet.vllm_command import vllm_command, vllm_environment
from appliance.host.engine_environments import ensure_environment, shipped_versions
from appliance.registry.manifest import Images, KvDtype, Lora, Profile, Quantization, Speculative
from appliance.registry.manifest_files import known_manifests
from appliance.registry.profile_changes import checked_profile, profile_text
from tests.support.small_models import write_model

PLAIN = Profile(context_length=1000)
EVERYTHING = Profile(
    context_length=1000,
    max_sequences=7,
    max_batched_tokens=2000,
    tensor_parallel=2,
    pipeline_parallel=3,
    data_parallel=4,
    expert_parallel=True,
    allow_pcie=True,
    quantization="fp8",
    kv_dtype="fp8_e4m3",
    gpu_memory_share=0.5,
    kv_cache_bytes=10**9,
    tool_parser="hermes",
    reasoning_parser="qwen3",
    remote_code=True,
    speculative=Speculative(tokens=5, lookup_max=6),
    lora=Lora(max_rank=64, max_active=2, max_loaded=9),
    images=Images(max_tokens_each=900),
)
AS_VLLM_READS_IT = {
    "max_model_len": 1000,
    "max_num_seqs": 7,
    "allowed_media_domains": ["nowhere.invalid"],
    "limit_mm_per_prompt": {"image": 8, "video": 0, "audio": 0},
    "max_num_batched_tokens": 2000,
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 3,
    "data_parallel_size": 4,
    "enable_expert_parallel": True,
    "quantization": "fp8",
    "kv_cache_dtype": "fp8_e4m3",
    "gpu_memory_utilization": 0.5,
    "kv_cache_memory_bytes": 10**9,
    "tool_call_parser": "hermes",
    "reasoning_parser": "qwen3",
    "trust_remote_code": True,
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 5,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 6,
    },
    "enable_lora": True,
    "max_lora_rank": 64,
    "max_loras": 2,
    "max_cpu_loras": 9,
}
# The parser takes any text for four of the values, so those are looked up where vLLM does later.
PARSE = """
import dataclasses, json, sys
from vllm.config import SpeculativeConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from pydantic import TypeAdapter

root, serve = FlexibleArgumentParser(), ServeSubcommand()
flags = serve.subparser_init(root.add_subparsers(dest="subparser"))._option_string_actions
speculation = {field.name: field.type for field in dataclasses.fields(SpeculativeConfig)}
parsed = []
for words in json.load(sys.stdin):
    # Spelt in full: the parser would also take the beginning of a longer flag.
    assert not [word for word in words[2:] if word.partition("=")[0] not in flags], words
    found = root.parse_args(words)
    serve.validate(found)
    assert found.quantization in (None, *QUANTIZATION_METHODS), found.quantization
    assert found.tool_call_parser in (None, *ToolParserManager.list_registered())
    assert found.reasoning_parser in ("", None, *ReasoningParserManager.list_registered())
    for name, value in (found.speculative_config or {}).items():
        TypeAdapter(speculation[name]).validate_python(value)
    parsed.append(vars(found))
print("\\n" + json.dumps(parsed, default=str))
"""


def test_a_section_is_changed_by_its_fields_and_switched_as_a_whole():
    assert checked_profile(PLAIN, {"lora": True}).lora == Lora()
    changed = checked_profile(EVERYTHING, {"lora.max_rank": 8, "speculative": False})
    assert (changed.lora, changed.speculative) == (
        Lora(max_rank=8, max_active=2, max_loaded=9),
        None,
    )
    assert checked_profile(PLAIN, {"lora": False, "lora.max_rank": 8}) == PLAIN
    assert "lora.max_rank=8" in profile_text(changed)
    assert EVERYTHING.gpu_count == 24


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"lora.max_rnk": 8}, "Did you mean 'lora.max_rank'"),
        ({"lora.max_rank": 7}, "lora.max_rank"),
        ({"lora.max_loaded": 1}, "not be less than max_active"),
        ({"kv_dtype": "fp7"}, "kv_dtype"),
        ({"expert_parallel": True}, "needs tensor_parallel or data_parallel"),
        ({"lora": 3, "lora.max_rank": 8}, "lora"),
        ({"extra_args": "--host"}, "no field 'extra_args'"),
    ],
)
def test_a_bad_change_is_named(changes, said):
    with pytest.raises(Invalid, match=said):
        checked_profile(PLAIN, changes)


def test_a_new_field_must_join_the_check_against_vllm():
    for name in Profile.__struct_fields__[1:]:
        assert getattr(EVERYTHING, name) != getattr(PLAIN, name), name


@pytest.mark.vllm
@pytest.mark.parametrize("version", shipped_versions())
def test_vllms_own_parser_takes_every_flag_and_value(version, home, tmp_path):
    executable = ensure_environment(version, "cpu", lambda _: None)
    choices = {
        "quantization": get_args(Quantization),
        "kv_dtype": get_args(KvDtype),
        "speculative.method": get_args(Speculative.__annotations__["method"]),
        "lora.max_rank": get_args(Lora.__annotations__["max_rank"]),
    }
    profiles = [
        EVERYTHING,
        *(checked_profile(PLAIN, {name: each}) for name in choices for each in choices[name]),
        *(manifest.profile for manifest in known_manifests(home).values()),
    ]
    folder = write_model(tmp_path / "m")
    environment = vllm_environment("cpu", [], tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENBOOTH_CACHE", str(tmp_path / "cache"))
        commands = [
            vllm_command(executable, "m", profile, folder, Path("/s/api"), device)[1:]
            for profile in profiles
            for device in ("gpu", "cpu")
        ]
    run = subprocess.run(
        [executable.with_name("python"), "-c", PARSE],
        input=json.dumps(commands),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-2000:]
    parsed = json.loads(run.stdout.splitlines()[-1])
    assert len(parsed) == len(commands)
    assert {name: parsed[0][name] for name in AS_VLLM_READS_IT} == AS_VLLM_READS_IT
