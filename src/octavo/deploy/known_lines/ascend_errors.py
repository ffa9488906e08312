"""Errors of vllm-ascend and of the CANN runtime under it."""

from collections.abc import Collection
from dataclasses import replace

from octavo.deploy.known_lines.known_line import CHECK, QUANTIZE, KnownLine

_PATCHED_W8A16 = "Serve w8a16 in a patched runtime."

# fmt: off
ERRORS = (
    KnownLine("310p-patch", "error", r"task not supported",
              "On the 310P, the stock runtime gives w8a16 weights a layout that their matmul does not take.",
              "Use a patched runtime, or w8a8.", "octavo quantize ORIGINAL -o DIR --gpu 310P3"),
    KnownLine("310p-graphs", "error", r"(?i:error|code|ret)\D{0,24}507903\b",
              "The NPU failed to capture a graph, as the 310P does.", "Add --enforce-eager."),
    KnownLine("310p-matmul", "error", r"QuantBatchMatmulV3.{0,200}(?:L0C|(?i:fail|error))|L0C.{0,80}conflict",
              "The NPU's int8 matmul failed, as is reported for some shapes on the 310P.",
              "Use a later vllm-ascend, or on the 310P w8a16 in a patched runtime."),
    KnownLine("ascend-streams", "error", r"ACLgraph has insufficient available streams|ACLgraph sizes capture fail",
              "The NPU has too few streams to capture so many batch sizes.",
              "List fewer cudagraph_capture_sizes in --compilation-config, or add --enforce-eager."),
    KnownLine("ascend-environment", "error", r"lib(?:atb|ascend\w*|hccl)\.so: cannot open shared object",
              "CANN's libraries are not on the path.",
              "Source set_env.sh of both ascend-toolkit and nnal/atb, and in a container mount the driver."),
    KnownLine("ascend-description", "error", r"KeyError: '[\w.]{1,200}\.weight'",
              "vllm-ascend looked a layer up in quant_model_description.json and did not find it. The checkpoint is in "
              "another format, or this release names the layer differently.",
              "Use a checkpoint in msmodelslim's format, or a later vllm-ascend.", QUANTIZE,
              frame=r"quant_description|is_layer_skipped_ascend|get_linear_quant_type"),
    KnownLine("ascend-flag", "error", r"KeyError: '[\w.]{1,200}(?:deq_scale|quant_bias|(?:input|weight)_offset)'",
              "The checkpoint is in msmodelslim's format, and the layer was not built for that format.",
              "Add --quantization ascend. Weights that were saved for each rank also need --load-format sharded_state.",
              CHECK, sglang="Add --quantization modelslim."),
    KnownLine("ascend-operator", "error",
              r"aclnn\w+ (?:or aclnn\w+ )?not in libopapi\.so|[Ss]oc ?[Vv]ersion.{0,60}(?:not |un)support"
              r"|[Ss]upport for \w+ is not implemented.{0,200}aclnn",
              "The installed CANN does not have this operator for this chip.",
              "Use the vllm-ascend image for this chip, which has matching CANN kernels."),
    KnownLine("ascend-dtype", "error", r"not implemented for DT_\w+, should be in dtype support list",
              "A CANN operator does not take this type on this chip. The 310P has no bfloat16, and no 910B has FP8.",
              "On the 310P, add --dtype float16. Otherwise use a checkpoint that was made for the chip.", QUANTIZE),
    KnownLine("ascend-compiler", "error", r"AclSetCompileopt.{0,120}error code is 500001|GEInitialize failed",
              "CANN's operator compiler could not start, so the fault is in its installation and not in the model.",
              "Source CANN's set_env.sh and keep its PYTHONPATH, or use the vllm-ascend image for this chip."),
    KnownLine("ascend-arguments", "error", r"call aclnn\w+ failed, detail:\s*EZ1001|AclNN_Parameter_Error",
              "A CANN operator refused the type, shape or layout of an argument, which the message names.",
              "Use the --dtype that the checkpoint was made for, and the CANN that this vllm-ascend requires."),
    KnownLine("ascend-kernel", "error", r"current working operator name is \w+|call aclnn\w+ failed",
              "A CANN operator failed. Operators run asynchronously, so the frame may be that of a later call.",
              "Run with ASCEND_LAUNCH_BLOCKING=1 and --enforce-eager to get CANN's own message, and check that CANN "
              "is the release that this vllm-ascend requires.", secondary=True),
)
# fmt: on


def reconcile(known: KnownLine, ids: Collection[str]) -> KnownLine:
    """Each of the 310P's two matmul errors alone is avoided by the other's scheme, so both together need the patch."""
    pair = {"310p-patch", "310p-matmul"}
    if known.id in pair and pair <= set(ids):
        return replace(known, remedy=_PATCHED_W8A16, command="")
    return known
