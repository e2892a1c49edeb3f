"""The command line and the environment of one vLLM engine."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import Invalid
from appliance.host.engine_environments import installed_vllm, pinned_versions
from appliance.host.home import user_cache
from appliance.registry.engine_tokenizer import engine_tokenizer
from appliance.registry.manifest import Profile, Speculative
from appliance.registry.model_folder import ModelConfig

_ALWAYS = (
    # Never a pickle, and the tokenizer and template that the gateway counts with.
    "--load-format=safetensors",
    "--tokenizer-mode=hf",
    # Salts keep tenants' caches apart only under a hash that resists collisions.
    "--prefix-caching-hash-algo=sha256",
    "--enable-prompt-tokens-details",
    "--scheduling-policy=priority",
    "--fingerprint-mode=none",
    "--disable-uvicorn-access-log",
)
# Left to itself, a multimodal model fetches any address that a request names. An empty list of
# domains allows them all, so this names one that cannot exist.
_NO_FETCHING = "--allowed-media-domains=nowhere.invalid"

_FIXED_VARIABLES = {
    "LANG": "C.UTF-8",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
    # Even on a unix socket, an engine opens TCP ports for its own parts.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Far longer than the gateway keeps an idle connection, so that the gateway closes first.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "60",
}
# Where the driver and compilers are, and the zone for templates that print the date.
_INHERITED = ("LD_LIBRARY_PATH", "CUDA_HOME", "CC", "CXX", "TZ")

_CPU_CACHE_CONTEXTS = 4
_CPU_CACHE_IF_UNKNOWN = 2**32
_MOST_CPU_THREADS = 8


def vllm_command(
    executable: Path,
    name: str,
    profile: Profile,
    folder: Path,
    socket: Path,
    device: str,
    *,
    pooling: bool = False,
) -> list[str]:
    options: dict[str, object] = {
        "uds": socket,
        "tokenizer": engine_tokenizer(folder),
        "served-model-name": name,
        "max-model-len": profile.context_length,
        "max-num-seqs": profile.max_sequences,
        "max-num-batched-tokens": profile.max_batched_tokens,
        "kv-cache-memory-bytes": profile.kv_cache_bytes,
        "tool-call-parser": profile.tool_parser,
        "reasoning-parser": profile.reasoning_parser,
        "quantization": profile.quantization,
        "kv-cache-dtype": None if profile.kv_dtype == "auto" else profile.kv_dtype,
        "speculative-config": profile.speculative and _speculation(profile.speculative),
    }
    # An encoder gives wrong embeddings from a cached prefix.
    switches = [*_ALWAYS, "--no-enable-prefix-caching" if pooling else "--enable-prefix-caching"]
    if pooling:
        options["runner"] = "pooling"
    if images := profile.images:
        limits = {"image": images.max_a_request, "video": 0, "audio": 0}
        options["limit-mm-per-prompt"] = json.dumps(limits)
    switches.append(_NO_FETCHING if profile.images else "--language-model-only")
    if profile.remote_code:
        switches.append("--trust-remote-code")
    if lora := profile.lora:
        switches.append("--enable-lora")
        options["max-lora-rank"] = lora.max_rank
        options["max-loras"] = lora.max_active
        options["max-cpu-loras"] = lora.max_loaded
    if profile.tool_parser:
        switches.append("--enable-auto-tool-choice")
    if device == "cpu":
        switches.append("--enforce-eager")
        options["kv-cache-memory-bytes"] = profile.kv_cache_bytes or _cpu_cache(profile, folder)
        # Most CPUs have no 16-bit arithmetic, and emulating it is several times slower.
        options["dtype"] = "float32"
    else:
        options["tensor-parallel-size"] = profile.tensor_parallel
        options["pipeline-parallel-size"] = profile.pipeline_parallel
        options["data-parallel-size"] = profile.data_parallel if profile.data_parallel > 1 else None
        if profile.expert_parallel:
            switches.append("--enable-expert-parallel")
        options["gpu-memory-utilization"] = profile.gpu_memory_share
    chosen = [f"--{flag}={value}" for flag, value in options.items() if value is not None]
    return [str(executable), "serve", str(folder), *chosen, *switches]


def _speculation(wanted: Speculative) -> str:
    config = {"method": wanted.method, "num_speculative_tokens": wanted.tokens}
    if wanted.method == "ngram":
        config |= {
            "prompt_lookup_min": min(2, wanted.lookup_max),
            "prompt_lookup_max": wanted.lookup_max,
        }
    return json.dumps(config)


def _cpu_cache(profile: Profile, folder: Path) -> int:
    """Left to itself, vLLM would take most of the host's memory."""
    per_token = ModelConfig(folder).kv_bytes_per_token
    if per_token is None:
        return _CPU_CACHE_IF_UNKNOWN
    return _CPU_CACHE_CONTEXTS * profile.context_length * per_token * 2  # At 32 bits.


def vllm_environment(device: str, gpu_uuids: Sequence[str], rpc_folder: Path) -> dict[str, str]:
    """The whole environment: none of the operator's tokens or `VLLM_*` settings gets through."""
    if device == "gpu" and not gpu_uuids:
        raise Invalid("A GPU engine needs at least one GPU.")
    # Each library keeps its compiled kernels under HOME, and looks for credentials there.
    engine_home = user_cache() / "engine-home"
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    variables |= _FIXED_VARIABLES | {
        "PATH": _search_path(device),
        "HOME": str(engine_home),
        "TORCHINDUCTOR_CACHE_DIR": str(engine_home / ".cache" / "torchinductor"),
        "VLLM_RPC_BASE_PATH": str(rpc_folder),
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_uuids) if device == "gpu" else "",
    }
    if device == "cpu":
        # Half of the cores, so that the gateway stays responsive.
        half = len(os.sched_getaffinity(0)) // 2
        variables["OMP_NUM_THREADS"] = str(max(1, min(half, _MOST_CPU_THREADS)))
        # Even in eager mode vLLM compiles a few functions, which would need a C++ compiler.
        variables["TORCHDYNAMO_DISABLE"] = "1"
    return variables


def _search_path(device: str) -> str:
    folders = [os.environ.get("PATH", os.defpath)]
    if device == "gpu":
        # Kernels are built at run time with `ninja`, which any GPU environment has in its bin.
        executables = (installed_vllm(version, "gpu") for version in pinned_versions())
        folders += [str(executable.parent) for executable in executables if executable]
    return os.pathsep.join(folders)
