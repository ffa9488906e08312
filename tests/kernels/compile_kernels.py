"""Compiles the Triton kernels to machine code for one architecture, such as 80, without a GPU.

The launchers run as they are, on CPU tensors, and each launch goes to the compiler with the arguments that it has.
"""

import re
import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from octavo.kernels.cuda import triton_matmul
from octavo.methods import gptq_triton
from octavo.scheme import FP8, W8A8, W8A8_ASYMMETRIC

# What Ampere's and Ada's consumer cards give one block.
SHARED_BYTES = 99 << 10


def compile_launch(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    fixed = {arg.name: values[arg.name] for arg in kernel.params if arg.is_constexpr or values[arg.name] is None}
    signature = {name: "constexpr" if name in fixed else mangle_type(values[name]) for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    built = triton.compile(
        ASTSource(kernel, signature, fixed, aligned), GPUTarget("cuda", int(sys.argv[1]), 32), options
    )
    assert built.asm["cubin"] and f".target sm_{sys.argv[1]}" in built.asm["ptx"]
    assert built.metadata.shared <= SHARED_BYTES, (signature, fixed, built.metadata.shared)
    if kernel is triton_matmul.matmul_tile and values["x"].dtype is not torch.float32:
        # Blackwell's own instructions name their types in another way.
        assert re.search(r"mma\S*(\.s8|\.b?f16|kind::i8|kind::f16)", built.asm["ptx"]), "no tensor cores"
    print(kernel.__name__, signature[kernel.arg_names[0]], fixed, built.metadata.shared)


JITFunction.run = compile_launch
for fp8 in False, True:
    gptq_triton.solve(*torch.empty(2, 128, 64), torch.empty(128, 128), fp8, *torch.empty(2, 128, 64))
for scheme, dtype in (W8A8, torch.bfloat16), (W8A8_ASYMMETRIC, torch.float16), (FP8, torch.float32):
    triton_matmul.quantize_rows(torch.empty(3, 4096, dtype=dtype), torch.ones(1) if scheme.is_fp8 else None, scheme)
KINDS = (torch.int8, 1), (torch.bfloat16, 1), (torch.float16, 32), (torch.float32, 1)
for (dtype, groups), rows in product(KINDS, (1, 100, 300)):
    x, row_scales = torch.empty(rows, 4096, dtype=dtype), torch.empty(rows, 1) if dtype is torch.int8 else None
    codes, bias = torch.empty(64, 4096, dtype=torch.int8), torch.empty(64) if rows == 1 else None
    zeros = code_sums = torch.empty(rows, dtype=torch.int32) if dtype is torch.int8 and rows == 100 else None
    out_dtype = torch.bfloat16 if x.itemsize == 1 else dtype
    triton_matmul.matmul(x, row_scales, zeros, codes, torch.empty(64, groups), code_sums, bias, out_dtype)
