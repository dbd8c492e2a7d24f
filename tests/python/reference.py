"""Attention in plain PyTorch, and the bounds that results must keep to."""

import functools

import torch

from seqweave import BlockLayout

DTYPES = [torch.float64, torch.bfloat16]


def plain_attention(
    q,
    k,
    v,
    *,
    causal=False,
    scale=None,
    window=None,
    layout=None,
    key_mask=None,
    document_ids=None,
    bias=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
):
    batch, tokens, heads, dim = q.shape
    k, v = (x.repeat_interleave(heads // x.size(2), 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or dim**-0.5)
    position = torch.arange(tokens, device=q.device)
    behind = position[:, None] - position
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * behind.abs()).to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)

    visible = torch.ones_like(scores, dtype=torch.bool)
    if causal:
        visible &= behind >= 0
    if window:
        visible &= behind.abs() < window
    if layout is not None:
        block = position // layout.block
        visible &= layout.to_dense().to(q.device)[:, block][:, :, block]
    if key_mask is not None:
        visible &= key_mask[:, None, None]
    if document_ids is not None:
        visible &= (document_ids[:, :, None] == document_ids[:, None])[:, None]
    scores = scores.masked_fill(~visible, -torch.inf)

    if sinks is not None:
        column = sinks.to(q.dtype).view(1, heads, 1, 1).expand(batch, heads, tokens, 1)
        scores = torch.cat((scores, column), -1)
    empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return torch.einsum("bhij,bjhd->bihd", weights[..., :tokens], v)


def random_heads(
    device, dtype=torch.float64, *, batch=2, tokens=77, heads=4, kv_heads=None, dim=32
):
    """q, k, v and a gradient for the output."""
    counts = heads, kv_heads or heads, kv_heads or heads, heads
    return [torch.randn(batch, tokens, count, dim).to(device, dtype) for count in counts]


def differentiate(function, *tensors):
    """The output and the inputs' gradients. The last tensor is the output's gradient."""
    inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
    out = function(*inputs)
    out.backward(tensors[-1].to(out.dtype))
    return [out.detach(), *(x.grad for x in inputs)]


def assert_matches(results, plain, tensors, part=lambda x: x):
    """Compares with `plain` in float64. A 16-bit type may err twice as much as `plain` in it.

    `part` takes this rank's part of a result; the bounds come from all of it.
    """
    exact = differentiate(plain, *(x.double() for x in tensors))
    if tensors[0].dtype == torch.float64:
        for result, expected in zip(results, exact, strict=True):
            torch.testing.assert_close(result, part(expected), rtol=1e-10, atol=1e-10)
        return
    for result, expected, rough in zip(results, exact, differentiate(plain, *tensors), strict=True):
        assert result.dtype == rough.dtype
        assert result.shape == part(expected).shape
        if result.numel():
            # One step of the type at the largest value, which any rounding may cost.
            floor = torch.finfo(tensors[0].dtype).eps * expected.abs().max()
            bound = 2 * (rough - expected).abs().max() + floor
            assert (result - part(expected)).abs().max() <= bound


def option_cases(device, *, batch=2, tokens=77, heads=4):
    position = torch.arange(tokens, device=device).expand(batch, tokens)
    per_head = torch.linspace(0.05, 1, heads, device=device)
    blocks = -(-tokens // 16)
    return {
        "full": {},
        "causal": {"causal": True, "scale": 0.3},
        "window": {"causal": True, "window": 9},
        "layout": {
            "layout": BlockLayout.from_dense(torch.rand(heads, blocks, blocks) < 0.5, 16, tokens)
        },
        "padding": {"causal": True, "key_mask": position >= 5},
        "documents": {"causal": True, "document_ids": position // 21},
        "bias": {"bias": torch.randn(1, heads, tokens, tokens).to(device)},
        "softcap": {"softcap": 1.5},
        "alibi": {"causal": True, "alibi_slopes": per_head},
        "sinks": {"causal": True, "sinks": 3 * per_head},
    }


OPTION_NAMES = list(option_cases("cpu"))


def plain_with(**options):
    return functools.partial(plain_attention, **options)
