"""Saves q, k and v of a pretrained language model, for `benchmarks/speed --heads`. It needs no GPU.

They are the first KV head and its query heads, in bfloat16, from a few evenly spaced layers.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="the model reads its beginning")
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=5)
    arguments = parser.parse_args()

    layers: list[list[Tensor]] = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        group = q[:, : q.shape[1] // k.shape[1]], k[:, :1], v[:, :1]
        layers.append([x.transpose(1, 2).bfloat16().contiguous() for x in group])
        return sdpa_attention_forward(module, q, k, v, *rest, **options)

    AttentionInterface.register("capture", attend)
    model = AutoModel.from_pretrained(
        arguments.model, attn_implementation="capture", dtype=torch.float32
    )
    tokens = AutoTokenizer.from_pretrained(arguments.model)(
        arguments.text.read_text(),
        truncation=True,
        max_length=arguments.tokens,
        return_tensors="pt",
    )
    with torch.no_grad():
        model(tokens.input_ids)
    kept = torch.linspace(0, len(layers) - 1, arguments.layers).round().int().tolist()
    name = Path(arguments.model).name
    torch.save({f"{name}, layer {n}": layers[n] for n in kept}, arguments.output)


if __name__ == "__main__":
    main()
