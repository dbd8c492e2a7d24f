"""Lets the library call a Python function between its two exchanges.

The library does not link to Python. It calls an operator, which is implemented here.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from seqweave._native import classes

Function = Callable[[Tensor, Tensor, Tensor], Tensor]
_functions: dict[int, Function] = {}


@contextlib.contextmanager
def as_native_attention(function: Function) -> Iterator[Any]:
    """The function as one of the library's attentions, for the time of the block.

    The library turns a failure into a RuntimeError on all ranks. A rank whose function raised gets
    its own exception back: callers catch it by type, and so does activation checkpointing.
    """
    raised: list[BaseException] = []

    def recording(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        try:
            return function(q, k, v)
        except BaseException as error:
            raised.append(error)
            raise RuntimeError(f"{type(error).__name__}: {error}") from None

    _functions[id(recording)] = recording
    try:
        yield classes._Attention.python(id(recording))
    except RuntimeError:
        if not raised:
            raise
    finally:
        del _functions[id(recording)]
    if raised:
        raise raised.pop()


def _call(handle: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _functions[handle](q, k, v)


torch.library.impl("seqweave::_call_python", "CompositeImplicitAutograd", _call)
