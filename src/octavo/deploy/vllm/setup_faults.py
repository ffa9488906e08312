"""Known failures that come from the card, its driver, the dtype or the KV cache. `fault_rules.py` includes them."""

from octavo.deploy.rules import A310P, ADDED, AGAIN, CPU, CT, CUDA, NPUS, TORCHAO, WITH_FP8, Case, Fault
from octavo.deploy.vllm.kernel_rules import has_fp8_cache
from octavo.families.known import REFUSE_FLOAT16
from octavo.scheme import FP8, FP8A16, W8A8, W8A16

_Q = "model_executor/layers/quantization"
_DTYPES = "config/model.py, _FLOAT16_NOT_SUPPORTED_MODELS, _resolve_auto_dtype"
_BUILDS = "envs.py, VLLM_MAIN_CUDA_VERSION; vLLM pull request 39878"
_PER_HEAD = "v1/attention/backends/flash_attn.py, supports_per_head_quant_scales"
_TO_GGUF = "octavo quantize {source} -o {new} --format gguf"
_ONE_SCALE = "Quantize the original again, which gives each layer one scale."


def _refuses_float16(case: Case) -> bool:
    return case.model.shape.model_type in REFUSE_FLOAT16


def _driver_before(case: Case, branch: int) -> bool:
    return (case.target.hardware.driver or branch) < branch


def _cuda_12_driver(case: Case) -> int:
    """Blackwell came with CUDA 12.8."""
    return 570 if case.sm >= 100 else 525


# fmt: off
SETUP_FAULTS = (
    # Cards
    Fault(id="too-old-card", platforms=CUDA, formats=WITH_FP8, schemes=(W8A8, W8A16, FP8, FP8A16), last="0.19.1",
          when=lambda c: c.sm < 75, source=f"{_Q}/compressed_tensors/compressed_tensors.py, _check_scheme_supported",
          message="vLLM's 8-bit kernels need compute capability 7.5.",
          remedy="Use GGUF in llama.cpp, or try the original with --dtype float16.", command=_TO_GGUF),
    Fault(id="too-old-card", platforms=CUDA, when=lambda c: c.sm < 75, first="0.20.0", source=_BUILDS,
          message="From 0.20.0, vLLM is built for compute capability 7.5 and later, so not even a float model runs on "
                  "this card.", remedy="Use GGUF in llama.cpp.", command=_TO_GGUF),

    # Drivers
    Fault(id="driver-too-old", platforms=CUDA, when=lambda c: _driver_before(c, _cuda_12_driver(c)), last="0.32.0",
          source=_BUILDS,
          message="No build of vLLM {version} runs on this card with driver R{case.target.hardware.driver}.",
          remedy="Update the driver to R580 or later."),
    Fault(id="driver-needs-cu129", level="warning", platforms=CUDA, first="0.20.0", last="0.32.0", source=_BUILDS,
          when=lambda c: _driver_before(c, 580) and not _driver_before(c, _cuda_12_driver(c)),
          message="The default wheel and image of vLLM {version} are for CUDA 13, which needs driver R580.",
          remedy="Use its cu129 wheel or the image vllm/vllm-openai:v{version}-cu129, or update the driver."),
    Fault(id="driver-too-old", platforms=CUDA, when=lambda c: _driver_before(c, 580), first="0.33.0", source=_BUILDS,
          message="After 0.32, vLLM is built only for CUDA 13, which needs driver R580, and this is "
                  "R{case.target.hardware.driver}.",
          remedy="Update the driver, or use the cu129 build of vLLM 0.32.0. On a data-centre card, the image may also "
                 "run with VLLM_ENABLE_CUDA_COMPATIBILITY=1."),
    Fault(id="driver-unknown", level="note", platforms=CUDA, when=lambda c: not c.target.hardware.driver,
          first="0.33.0", source=_BUILDS, message="vLLM {version} needs NVIDIA's driver R580 or later.",
          remedy="Give --driver to check yours."),

    # Dtypes
    Fault(id="float16-refused", platforms=A310P, when=_refuses_float16, source=_DTYPES,
          message="The 310P runs only float16, which vLLM refuses for this architecture.", remedy="Use another chip."),
    Fault(id="float16-refused", platforms=CUDA, when=lambda c: 75 <= c.sm < 80 and c.scheme and _refuses_float16(c),
          source=_DTYPES,
          message="This card has no bfloat16, and vLLM refuses float16 for this architecture. It would fall back to "
                  "float32, which no 8-bit kernel takes.",
          remedy="Use an Ampere card or later, or GGUF in llama.cpp."),
    Fault(id="float32-fallback", level="unknown", platforms=CUDA, source=_DTYPES,
          when=lambda c: 75 <= c.sm < 80 and not c.model.scheme and _refuses_float16(c),
          message="This card has no bfloat16, so vLLM runs this architecture in float32. The weights and the cache "
                  "then take twice the planned memory.", remedy="Use an Ampere card or later."),
    Fault(id="float16-overflow", level="warning", platforms=CUDA + A310P, source=_DTYPES,
          when=lambda c: c.sm < 80 and c.model.shape.family.overflows_float16 and not _refuses_float16(c),
          message="This device has no bfloat16, so the model runs in float16, which its activations can overflow.",
          remedy="Check its answers there."),
    Fault(id="torchao-dtype", level="warning", platforms=CUDA, formats=TORCHAO, schemes=(FP8,), flag="--dtype bfloat16",
          when=lambda c: c.sm >= 89 and not c.per_tensor and c.model.served_dtype(c.target) != "bfloat16",
          source=f"{_Q}/torchao.py, TorchAOLinearMethod; torchao's quant_api",
          message="torchao's FP8 with a scale for each row takes only bfloat16, so vLLM starts only with --dtype "
                  "bfloat16.",
          remedy=ADDED),

    # KV caches
    Fault(id="fp8-cache", platforms=CUDA, when=lambda c: c.fp8_cache and c.sm < 80, first="0.24.0",
          source="v1/attention/backends/flashinfer.py, supports_compute_capability; "
                 "v1/attention/backends/triton_attn.py, TritonAttentionBackend",
          message="No attention backend has an FP8 cache on this card.", remedy="Use --kv-cache none."),
    Fault(id="fp8-cache", level="unknown", platforms=CUDA + NPUS,
          source="v1/attention/backend.py, supports_kv_cache_dtype",
          when=lambda c: c.fp8_cache and (not c.sm or (c.sm < 80 and not c.target.since("0.24.0"))),
          message="Whether this device has an FP8 cache is unknown.", remedy="If it fails, use --kv-cache none."),
    Fault(id="fp8-cache", platforms=CPU, source="v1/attention/backends/cpu_attn.py, _get_attn_isa",
          when=lambda c: c.fp8_cache and not has_fp8_cache(c.target),
          message="An FP8 cache needs AVX-512 or AMX, which this CPU lacks.", remedy="Use --kv-cache none."),
    Fault(id="float16-cache", platforms=CUDA, formats=CT, first="0.16.0", last="0.17.1",
          when=lambda c: c.model.cache_scales and not c.fp8_cache and c.model.served_dtype(c.target) == "float16",
          source="config/cache.py, CacheDType",
          message="KV scales make the cache FP8 in vLLM {version}, which has no flag for a float16 cache.",
          remedy="Use vLLM 0.18.0 or later."),
    Fault(id="per-head-scales", platforms=CUDA, formats=CT, when=lambda c: c.model.per_head_cache_scales, last="0.14.1",
          source=f"{_Q}/compressed_tensors/compressed_tensors.py, validate_kv_cache_scheme",
          message="vLLM {version} refuses KV scales for each head.", remedy=_ONE_SCALE,
          command=AGAIN + " --kv-cache fp8"),
    Fault(id="per-head-scales", platforms=CUDA, formats=CT, first="0.15.0", source=_PER_HEAD,
          when=lambda c: c.model.per_head_cache_scales and c.sm != 90 and not 100 <= c.sm < 110,
          message="KV scales for each head need FlashAttention 3, which this card lacks, even with a 16-bit cache.",
          remedy=_ONE_SCALE, command=AGAIN + " --kv-cache fp8"),
    Fault(id="per-head-scales", level="unknown", platforms=CUDA + CPU, formats=CT, first="0.15.0", source=_PER_HEAD,
          when=lambda c: c.model.per_head_cache_scales and (not c.sm or 100 <= c.sm < 110),
          message="KV scales for each head are known to work only with FlashAttention 3, on Hopper.", remedy="Try it."),
)
# fmt: on
