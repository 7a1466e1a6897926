"""Turns a SmolLM2 checkpoint into a Q8_0 GGUF file, without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

CHECKPOINT_FILES = ["config.json", "tokenizer.json", "model.safetensors"]
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def convert(checkpoint: Path, target: Path) -> None:
    """Write the model in the folder `checkpoint` to the file `target`."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _add_config(writer, config)
    _add_tokenizer(writer, tokenizer)
    _add_weights(writer, checkpoint / "model.safetensors", config)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_config(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)


def _add_weights(writer: gguf.GGUFWriter, safetensors: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weights in _read_tensors(safetensors):
        name = names.get_name(key, try_suffixes=(".weight",))
        if name is None:
            raise ValueError(f"{key} is not a tensor of a Llama model")
        if key.endswith("q_proj.weight"):
            weights = _interleave(weights, config["num_attention_heads"])
        elif key.endswith("k_proj.weight"):
            weights = _interleave(weights, config["num_key_value_heads"])
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, Q8_0), raw_dtype=Q8_0)


def _read_tensors(safetensors: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    with safetensors.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        origin = file.tell()
        for key, entry in index.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{key} is stored as {entry['dtype']}, not BF16")
            start, end = entry["data_offsets"]
            file.seek(origin + start)
            # numpy has no bfloat16, but one is exactly the upper half of a float32.
            bits = np.frombuffer(file.read(end - start), "<u2").astype(np.uint32)
            yield key, (bits << 16).view(np.float32).reshape(entry["shape"])


def _interleave(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    # The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbours.
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)
