import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from deploy.local_model.convert import convert

CONFIG = {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "max_position_embeddings": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.25,
    "rope_theta": 5000,
    "vocab_size": 5,
}
TOKENIZER = {
    "added_tokens": [{"content": "<end>", "special": True}, {"content": "aab", "special": False}],
    "model": {
        "vocab": {"ab": 3, "<end>": 2, "a": 0, "aab": 4, "b": 1},
        "merges": ["a b", ["a", "ab"]],
    },
}


def numbered_rows(count: int) -> bytes:
    """A bfloat16 matrix, 32 wide, in which every value of row n is n."""
    values = np.arange(count, dtype="<f4").repeat(32)
    return values.view("<u2")[1::2].tobytes()


TENSORS = {
    "model.norm.weight": ([4], bytes.fromhex("803f 20c0 4940 007f")),
    "model.layers.0.self_attn.q_proj.weight": ([32, 32], numbered_rows(32)),
    "model.layers.0.self_attn.k_proj.weight": ([16, 32], numbered_rows(16)),
    "model.layers.0.self_attn.v_proj.weight": ([16, 32], numbered_rows(16)),
}


def converted(folder: Path, tensors: dict = TENSORS, dtype: str = "BF16") -> gguf.GGUFReader:
    index, data = {"__metadata__": {"format": "pt"}}, b""
    for key, (shape, raw) in tensors.items():
        span = [len(data), len(data) + len(raw)]
        index[key] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        data += raw
    header = json.dumps(index).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    convert(folder, folder / "tiny.gguf")
    return gguf.GGUFReader(folder / "tiny.gguf")


def tensor(model: gguf.GGUFReader, name: str) -> gguf.ReaderTensor:
    return next(found for found in model.tensors if found.name == name)


def test_bfloat16_is_widened_exactly(tmp_path: Path) -> None:
    norm = tensor(converted(tmp_path), "output_norm.weight")
    assert norm.tensor_type.name == "F32"
    assert norm.data.tolist() == [1.0, -2.5, 3.140625, 2.0**127]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("attn_q", [head + row for head in (0, 8, 16, 24) for row in (0, 4, 1, 5, 2, 6, 3, 7)]),
        ("attn_k", [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]),
        ("attn_v", list(range(16))),
    ],
)
def test_only_query_and_key_heads_are_interleaved(tmp_path: Path, name: str, rows: list) -> None:
    matrix = tensor(converted(tmp_path), f"blk.0.{name}.weight")
    assert matrix.tensor_type.name == "Q8_0"
    values = gguf.dequantize(matrix.data, matrix.tensor_type)
    np.testing.assert_allclose(values, [[row] * 32 for row in rows], rtol=1e-3)


def test_metadata_comes_from_the_config_and_the_tokenizer(tmp_path: Path) -> None:
    expected = {
        "general.architecture": "llama",
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 0.25,
        "llama.block_count": 1,
        "llama.context_length": 512,
        "llama.embedding_length": 32,
        "llama.feed_forward_length": 64,
        "llama.rope.dimension_count": 8,
        "llama.rope.freq_base": 5000,
        "llama.vocab_size": 5,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.merges": ["a b", "a ab"],
        "tokenizer.ggml.token_type": [1, 1, 3, 1, 1],
        "tokenizer.ggml.tokens": ["a", "b", "<end>", "ab", "aab"],
    }
    fields = converted(tmp_path).fields
    assert {key: fields[key].contents() for key in expected} == expected


def test_float16_is_refused_rather_than_misread(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="stored as F16"):
        converted(tmp_path, dtype="F16")


def test_another_architecture_is_refused(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="not a tensor of a Llama model"):
        converted(tmp_path, {"vision.patches.weight": ([1], b"\0\0")})
