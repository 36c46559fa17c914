"""Makes Triton's interpreter run our kernels as a GPU would.

It keeps bf16 and FP8 as raw integers and computes on those, and lacks TMA's add and block-scaled matmuls.
`python -m tests.kernels.interpreter MODULE ...` runs a command on the mended interpreter.
With `--hopper_sums` before MODULE, FP8 matmuls sum as Hopper's tensor cores do (`accumulator.py`).
"""

import functools
import os
import runpy
import sys

import numpy as np
import torch

from tests.kernels import accumulator, cublas

STORED_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


@functools.cache
def mend():
    import triton
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

    from quintet_kernels.gpu import tiles

    def decoded(x):
        if x.dtype.scalar.name not in STORED_AS_BITS:
            return x
        values = torch.from_numpy(np.array(x.data)).view(STORED_AS_BITS[x.dtype.scalar.name][0])
        return TensorHandle(values.float().numpy(), tl.float32)

    def encoded(x, kind):
        if kind.name not in STORED_AS_BITS:
            return TensorHandle(x.data.astype(_get_np_dtype(kind)), kind)
        dtype, bits = STORED_AS_BITS[kind.name]
        values = torch.from_numpy(np.array(x.data, dtype=np.float32))
        return TensorHandle((values.clamp(-448, 448) if kind.is_fp8() else values).to(dtype).view(bits).numpy(), kind)

    plain_dot, plain_binary = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op

    def cast(self, x, kind, rounding=None):
        return encoded(decoded(x), kind.scalar)

    def binary(self, a, b, op):
        result = plain_binary(self, decoded(a), decoded(b), op)
        narrow = a.dtype.scalar.name in STORED_AS_BITS and result.data.dtype != bool
        return encoded(result, a.dtype.scalar) if narrow else result

    def dot(self, a, b, total, precision, imprecise_terms):
        if not (accumulator.enabled and a.dtype.scalar.is_fp8()):
            return plain_dot(self, decoded(a), decoded(b), total, precision, imprecise_terms)
        result = accumulator.tile_dot(decoded(a).data, decoded(b).data, total.data, imprecise_terms)
        return TensorHandle(result, tl.float32)

    def descriptor_add(self, descriptor, x, at):
        return descriptor.store(at, descriptor.load(at) + x)

    def dot_scaled(self, a, a_scale, a_format, b, b_scale, b_format, total, *_):
        a_factor, b_factor = (np.exp2(s.handle.data - 127.0).repeat(32, 1) for s in (a_scale, b_scale))
        matmul = (decoded(a.handle).data * a_factor) @ (decoded(b.handle).data * b_factor.T)
        return tl.tensor(TensorHandle((total.handle.data + matmul).astype(np.float32), tl.float32), total.type)

    def validate_in_bytes(descriptor):
        """Triton 3.5's interpreter asks that 16 divide a stride's elements, where the hardware asks it of its bytes."""
        size = descriptor.base.get_element_ty().primitive_bitwidth // 8
        *outer, last = (stride.data.item() for stride in descriptor.strides)
        assert descriptor.base.data.item() % 16 == 0 and last == 1 and all(size * stride % 16 == 0 for stride in outer)

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.binary_op, InterpreterBuilder.create_dot = binary, dot
    TritonSemantic.descriptor_atomic_add, TritonSemantic.dot_scaled = descriptor_add, dot_scaled
    if triton.__version__.startswith("3.5."):
        interpreter.TensorDescHandle.validate = validate_in_bytes
    torch._scaled_mm = cublas.scaled_mm
    tiles.describe = lambda device: (90, 2)  # so few processors that a persistent program takes several tiles


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    mend()
    del sys.argv[0]
    if sys.argv[0] == "--hopper_sums":
        accumulator.enabled = True
        del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
