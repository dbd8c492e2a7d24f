"""Refuses the models that are known to give other results on shards than on whole sequences."""

from typing import Any

from torch import Tensor

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}


def check_can_be_split(model: Any, tokens: int, position_ids: Tensor | None) -> None:
    """Raises if the model looks along the sequence, or counts positions, outside its attention."""
    config = model.config.get_text_config()
    name = config.model_type
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := set(kinds) - _ATTENTION_LAYERS:
        raise ValueError(
            f"the {', '.join(sorted(others))} layers of {name} cannot be split along the sequence"
        )
    if any(getattr(config, key, False) for key in ("is_encoder_decoder", "add_cross_attention")):
        raise ValueError(f"the cross-attention of {name} cannot be split along the sequence")
    if getattr(config, "attn_temperature_tuning", False):
        raise ValueError(
            f"the attn_temperature_tuning of {name} cannot be split along the sequence: it counts "
            "positions from the start of each shard"
        )
    if not model.is_backend_compatible():
        raise ValueError(
            f"{name} cannot be split along the sequence: its is_backend_compatible() is false, so "
            "it may ignore the registered attention or the positions of a shard"
        )
    embeddings = getattr(model.base_model, "embeddings", None)
    if position_ids is None and hasattr(embeddings, "create_position_ids_from_input_ids"):
        raise ValueError(f"{name} does not count positions from 0, so the batch needs position_ids")

    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = parameters.get("rope_type")
        if kind == "dynamic":
            limit = config.max_position_embeddings
        elif kind == "longrope":
            limit = parameters["original_max_position_embeddings"]
        else:
            continue
        if (tokens if position_ids is None else position_ids.max() + 1) > limit:
            raise ValueError(
                f'beyond {limit} positions, "{kind}" rotary frequencies depend on the last '
                "position that a rank holds, and so would differ between ranks"
            )
