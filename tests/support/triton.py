"""Runs and compiles jax-triton kernels without a GPU. Triton is imported only on use."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import mxfp4


@dataclass(frozen=True)
class Card:
    capability: int
    shared_memory: int  # The most bytes that one thread block may have.


CARDS = {
    "A100": Card(80, 163 * 1024),
    "L40S": Card(89, 99 * 1024),
    "H100": Card(90, 227 * 1024),
    "B200": Card(100, 227 * 1024),
}


@dataclass(frozen=True)
class Kernel:
    name: str
    shared_memory: int
    ptx: str


@contextmanager
def lowering_for(card):
    """Within this, `.lower(lowering_platforms=("cuda",))` compiles Triton kernels for a card in
    CARDS, and fails on one that overflows its shared memory. Yields the set of Kernels so far.

    Only the launcher is faked, which is part of JAX's CUDA plugin. The result cannot be run.
    """
    from jax_triton import triton_lib

    kernels, limit = set(), CARDS[card].shared_memory

    def call(kernel, *_):
        assert kernel.shared_memory <= limit, (
            f"{kernel.name} needs {kernel.shared_memory} bytes of shared memory; {card} has {limit}"
        )
        kernels.add(kernel)
        return SimpleNamespace(to_proto=lambda *_: kernel.name.encode())

    launcher = SimpleNamespace(
        get_compute_capability=lambda _: CARDS[card].capability,
        TritonKernel=lambda name, _warps, _ctas, shared, ptx, *_: Kernel(name, shared, ptx),
        TritonKernelCall=call,
        create_array_parameter=lambda *_: None,
        create_scalar_parameter=lambda *_: None,
    )
    jax.clear_caches()  # JAX would reuse what it lowered for another card.
    with mock.patch.object(triton_lib, "triton_kernel_call_lib", launcher):
        yield kernels


@contextmanager
def interpreting():
    """Functions called or traced within this run their Triton kernels on the CPU. Outputs start as
    NaN, and a load or store outside the arguments is an error."""

    def triton_call(*args, kernel, out_type, grid, name, num_warps, num_stages, **constants):
        refs = {index: arg for index, arg in enumerate(args) if isinstance(arg, jax.Ref)}
        launch = partial(_launch, kernel, out_type, grid, constants, list(refs))
        args = [np.int32(arg) if isinstance(arg, int) else arg for arg in args]
        args = [arg[...] if index in refs else arg for index, arg in enumerate(args)]
        if any(isinstance(arg, jax.core.Tracer) for arg in args):
            call = _keeping_subnormals(launch) if jax.__version_info__ < (0, 12) else launch
            outputs, written = jax.pure_callback(call, (out_type, [args[i] for i in refs]), *args)
        else:
            outputs, written = launch(*args)  # In place, however large the arrays.
        for ref, array in zip(refs.values(), written, strict=True):
            ref[...] = array
        return outputs

    with (
        mock.patch("pallas_kernels.paged_attention.portable.triton_call", triton_call),
        mock.patch("pallas_kernels.latent_attention.portable.triton_call", triton_call),
        mock.patch("pallas_kernels.grouped_matmul.portable.triton_call", triton_call),
        mock.patch("pallas_kernels.int4_matmul.portable.triton_call", triton_call),
        mock.patch("pallas_kernels.gated_delta.portable.prepare.triton_call", triton_call),
        mock.patch("pallas_kernels.gated_delta.portable.scan.triton_call", triton_call),
        mock.patch("pallas_kernels.gated_delta.portable.singles.triton_call", triton_call),
        mock.patch("pallas_kernels.gated_delta.portable.verify.triton_call", triton_call),
        # The interpreter cannot run PTX. The GPU's tests run the real function.
        mock.patch("pallas_kernels.int4_matmul.portable.dequantize_plane", _dequantize_plane),
        mock.patch("pallas_kernels.int4_matmul.portable.scale_plane", _scale_plane),
    ):
        yield


def _keeping_subnormals(function):
    """JAX 0.11 flushes them to zero in a callback, and the kernels read codes as subnormals. A
    thread that starts outside the callback does not inherit that mode."""
    thread = ThreadPoolExecutor(1)
    thread.submit(int).result()
    return lambda *args: thread.submit(function, *args).result()


def _dequantize_plane(words, plane, scale, zero):
    return ((words >> 4 * plane & 15).to(scale.dtype) - zero) * scale


def _scale_plane(words, plane, factor):
    scaled = words.to(factor.dtype)
    exact = mxfp4.decode_plane(words.handle.data, plane) * factor.handle.data.astype(float)
    scaled.handle.data = (exact * 2.0**-126).astype(jnp.bfloat16)
    return scaled


def _launch(kernel, out_type, grid, constants, refs, *args):
    """Returns the outputs, and what the kernel leaves in the arguments at the indexes `refs`."""
    import triton.language as tl
    from jax_triton.triton_lib import get_type_id
    from triton.runtime.interpreter import TensorHandle

    def argument(array):
        kind = tl.str_to_ty(get_type_id(jax.typeof(array)), None)
        if array.ndim == 0:
            return tl.tensor(TensorHandle(array.reshape(1), kind.element_ty), kind.element_ty)
        return tl.tensor(TensorHandle(np.uint64([array.ctypes.data]), kind), kind)

    outputs = jax.tree.map(lambda out: np.full(out.shape, np.nan, out.dtype), out_type)
    arrays = [np.asarray(arg, order="C", copy=i in refs or None) for i, arg in enumerate(args)]
    arrays += jax.tree.leaves(outputs)
    with _interpreter(arrays) as builder:
        grid = (*grid, 1, 1)[:3]
        builder.set_grid_dim(*grid)
        for index in product(*map(range, grid)):
            builder.set_grid_idx(*index)
            kernel(*map(argument, arrays), **constants)
    return outputs, [arrays[index] for index in refs]


@contextmanager
def _interpreter(arrays):
    """Triton's own interpreter, without its need for PyTorch and for a process to itself."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    builder, numpy_type = interpreter.interpreter_builder, interpreter._get_np_dtype

    def with_bfloat16(kind):  # The interpreter would do arithmetic on the raw bits.
        return np.dtype(jnp.bfloat16) if kind.scalar == tl.bfloat16 else numpy_type(kind)

    def cast(source, kind):
        return interpreter.TensorHandle(source.data.astype(with_bfloat16(kind)), kind.scalar)

    def bfloat16(value):
        return interpreter.TensorHandle(np.array([value], jnp.bfloat16), tl.bfloat16)

    def dot(a, b, acc, precision, *rest, exact=builder.create_dot):
        if a.data.dtype == np.float32 and precision.name == "TF32":  # 13 bits go unread.
            a, b = (
                interpreter.TensorHandle((x.data.view(np.int32) & -(2**13)).view("f4"), x.dtype)
                for x in (a, b)
            )
        return exact(a, b, acc, precision, *rest)

    def in_bounds(access, mask_at):
        def checked(*args):
            # The interpreter leaves a comparison of scalars as integers, which 3.9 refuses.
            args[mask_at].data = args[mask_at].data != 0
            offsets = (args[0].data[args[mask_at].data] - array.ctypes.data for array in arrays)
            inside = (offset < array.nbytes for offset, array in zip(offsets, arrays, strict=True))
            assert any(map(np.all, inside)), "out of bounds"
            return access(*args)

        return checked

    with ExitStack() as stack:
        for owner, name, replacement in (
            (triton.JITFunction, "__call__", lambda self, *args, **kw: self.fn(*args, **kw)),
            (interpreter, "_get_np_dtype", with_bfloat16),
            (builder, "cast_impl", cast),
            (builder, "get_bf16", bfloat16),
            (builder, "create_dot", dot),
            (builder, "create_masked_load", in_bounds(builder.create_masked_load, 1)),
            (builder, "create_masked_store", in_bounds(builder.create_masked_store, 2)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        languages = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(languages).restore)
        yield builder
