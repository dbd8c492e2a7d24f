import pytest
import torch

import seqweave

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("kernel", [None, "portable"])
@pytest.mark.parametrize("mode", ["fixed", "bslongformer"])
def test_a_cached_plan_never_waits_for_the_gpu(mode, kernel):
    """A CUDA graph cannot be captured around anything that does."""
    tokens = 4200
    torch.manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, tokens, 2, 64, device="cuda", dtype=torch.bfloat16)
    documents = torch.arange(tokens, device="cuda")[None] // 3000
    options = {
        "layout": seqweave.BlockLayout.from_config({"mode": mode}, 2, tokens),
        "document_ids": documents,
        "key_mask": documents >= 0,
        "sinks": torch.ones(2, device="cuda"),
        "kernel": kernel,
    }

    def run():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out = seqweave.attention(*inputs, **options)
        return out.detach(), *torch.autograd.grad(out, inputs, grad_out)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    v.normal_()
    documents[:, 1000:] += 1
    graph.replay()
    for actual, expected in zip(replayed, run(), strict=True):
        torch.testing.assert_close(actual, expected)
