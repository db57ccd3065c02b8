"""Patches that make Triton's interpreter behave like a GPU. Each has a canary in test_interpreter.py."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_storages = []


def patch():
    _wrap(interpreter, "_patch_lang_tensor", _index_any_shape)
    _wrap(InterpreterBuilder, "cast_impl", _round_bfloat16)
    _wrap(GridExecutor, "_init_args_hst", _record_storages)
    _wrap(InterpreterBuilder, "create_masked_load", _checked_load)
    _wrap(InterpreterBuilder, "create_masked_store", _checked_store)


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _index_any_shape(original, tensor, scope):
    """Triton 3.6 calls int() on a one-element array for a loop bound, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _round_bfloat16(original, builder, source, target):
    """The interpreter truncates where a GPU rounds to nearest."""
    if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
        return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return original(builder, source, target)


def _record_storages(original, executor, args, kwargs):
    args, kwargs = original(executor, args, kwargs)
    storages = [x.untyped_storage() for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    _storages[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    return args, kwargs


def _check_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size and not any(start <= addresses.min() and addresses.max() < end for start, end in _storages):
        raise IndexError("the kernel reached outside its arguments")


def _checked_load(original, builder, pointers, mask, other, *rest):
    _check_bounds(pointers, mask)
    if other is None:  # A GPU leaves masked lanes undefined; the interpreter's zeros would hide their use.
        element = pointers.get_element_ty()
        garbage = np.empty(pointers.data.shape, interpreter._get_np_dtype(element))
        garbage.reshape(-1).view(np.uint8).fill(0xFF)
        other = TensorHandle(garbage, element)
    return original(builder, pointers, mask, other, *rest)


def _checked_store(original, builder, pointers, value, mask, *rest):
    _check_bounds(pointers, mask)
    return original(builder, pointers, value, mask, *rest)
