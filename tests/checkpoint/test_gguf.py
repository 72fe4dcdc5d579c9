import random
import shutil

import gguf
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paceline import LLM, SamplingParams
from paceline.checkpoint.formats import dequantize
from paceline.checkpoint.gguf.header import read_header
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError, OptionError, PacelineError
from paceline.models.decoder_weights import decoder_weights
from paceline.models.weights import EMBEDDING, HEAD
from paceline.text.tokenizer import Tokenizer
from support.cpu import REFERENCE, cpu_backend
from support.gguf_files import gguf_copy
from support.models import TargetRunner, random_tokens
from support.tiny import make_target

TOKENS = random_tokens(24)
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_5_text": {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
    "muse_glimmer": {"sliding_window": 8},
}


@pytest.fixture(scope="module", params=MODELS)
def original(request, tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("original"), request.param, **MODELS[request.param])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def logits(model):
    return TargetRunner(model, REFERENCE, tokens=64).logits(TOKENS)


def test_a_converted_model_gives_the_originals_logits(original, file):
    assert_close(logits(gguf_copy(file, original)), logits(original), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_blocks_are_kept_exactly_and_in_the_originals_order(original, file, kind):
    converted, plain = Checkpoint.open(gguf_copy(file, original, kind)), Checkpoint.open(original)
    matrices = [n for n, t in plain.tensors.items() if len(t.shape) == 2 and "vision" not in n]
    for name in matrices:
        source = MatrixSource(converted, (name.replace("language_model.", ""),), None)
        expected = MatrixSource(plain, (name,), kind.lower()).blocks(1, 50)
        assert source.format == kind.lower()
        assert all(map(torch.equal, source.blocks(1, 50), expected)), name


@pytest.mark.parametrize(("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_16_bit_matrices_keep_their_type(tiny_target, file, kind, dtype):
    converted = Checkpoint.open(gguf_copy(file, tiny_target, kind))
    for name in (EMBEDDING, "model.layers.1.self_attn.k_proj.weight"):
        assert_close(
            converted.tensor(name),
            Checkpoint.open(tiny_target).tensor(name).to(dtype),
            atol=0,
            rtol=0,
        )


def test_llama_3s_rope_scaling_comes_from_its_table(tmp_path, file):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    original = make_target(tmp_path / "original", rope_parameters=rope)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(original))
    table = 500.0 ** -(torch.arange(8) / 8) / scaled
    gguf_copy(file, original, tensors={"rope_freqs.weight": table})
    assert_close(logits(file), logits(original), atol=1e-4, rtol=0)


def test_the_finer_tensors_of_a_q4_0_file_are_held_in_q8_0(tmp_path, file):
    original = make_target(tmp_path / "original", hidden_size=256, num_hidden_layers=1)
    generator = torch.Generator().manual_seed(0)
    head = torch.randint(256, (288, 210), dtype=torch.uint8, generator=generator)
    head.view(torch.float16)[:, -1] = 2**-14  # a Q6_K block ends with its scale
    types = {
        "output.weight": "Q6_K",
        "blk.0.ffn_down.weight": "Q4_1",
        "blk.0.attn_v.weight": "Q8_0",
    }
    gguf_copy(file, original, "Q4_0", types, tensors={"output.weight": head})
    weights = decoder_weights(Checkpoint.open(file))
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}

    def held(name):
        assert weights.matrices[name].format == "q8_0"
        return dequantize(weights.matrices[name].blocks())

    for ours, theirs in {
        HEAD: "output",
        "model.layers.0.mlp.down_proj.weight": "blk.0.ffn_down",
    }.items():
        expected = torch.from_numpy(stored[f"{theirs}.weight"])
        assert (held(ours) - expected).norm() < 0.01 * expected.norm()
    stack = weights.matrices["model.layers.0.self_attn.qkv_proj.weight"]
    exact = torch.cat([weights.checkpoint.tensors[name].read() for name in stack.names])
    assert torch.equal(held("model.layers.0.self_attn.qkv_proj.weight"), exact)


def test_a_finer_delta_net_output_gets_its_heads_back_in_order(tmp_path, file):
    """As in the published Q4_0 files of Qwen3.5 and its successors."""
    settings = MODELS["qwen3_5_text"] | {"linear_num_value_heads": 8}
    original = make_target(tmp_path / "original", "qwen3_5_text", **settings)
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (64, 176), dtype=torch.uint8, generator=generator)
    blocks.view(torch.float16)[:, :2] = 2**-10  # a Q5_K block begins with its two scales
    name = "blk.0.ssm_out.weight"
    gguf_copy(file, original, "Q4_0", {name: "Q5_K"}, tensors={name: blocks})
    weights = decoder_weights(Checkpoint.open(file))
    held = dequantize(weights.matrices["model.layers.0.linear_attn.out_proj.weight"].blocks())
    stored = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.Q5_K))
    expected = stored.unflatten(1, (8, 32))[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
    assert (held - expected).norm() < 0.01 * expected.norm()


def test_muses_pattern_may_be_a_period_but_its_norms_may_not_vary(tmp_path, file):
    original = make_target(tmp_path / "original", "muse_glimmer")
    gguf_copy(file, original, metadata={"muse-glimmer.attention.sliding_window_pattern": 2})
    config = decoder_weights(Checkpoint.open(file)).model.config
    assert (config.windows, config.unrotated_layers) == ((24, None, 24, None), (1, 3))
    gguf_copy(file, original, tensors={"blk.2.attn_q_norm.weight": torch.ones(32)})
    with pytest.raises(CheckpointError, match=r"weights that vary in blk\.2\.attn_q_norm"):
        Checkpoint.open(file)


def test_a_quantized_embedding_is_held_and_counted_in_fp16(tiny_target, file):
    weights = decoder_weights(Checkpoint.open(gguf_copy(file, tiny_target, "Q8_0")))
    backend = cpu_backend()
    matrices = sum(map(backend.matrix_bytes, weights.matrices.values()))
    table = weights.checkpoint.tensor(EMBEDDING)
    assert table.dtype == torch.float16
    assert weights.device_bytes(backend) == matrices + table.nbytes
    assert torch.equal(
        table, dequantize(weights.checkpoint.tensors[EMBEDDING].blocks(slice(None))).half()
    )


def test_the_engine_chats_from_a_gguf_file_as_from_the_same_weights(tiny_target, file):
    gguf_copy(file, tiny_target, "Q8_0", {"token_embd.weight": "F32"})
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=12)
    [ours], [expected] = (
        LLM(model, quantization="q8_0", draft="none", max_model_len=64).chat(messages, params)
        for model in (file, tiny_target)
    )
    assert (ours.token_ids, ours.text) == (expected.token_ids, expected.text)


def test_only_a_files_own_quantization_can_be_asked_for(tiny_target, file):
    gguf_copy(file, tiny_target, "Q4_0", {"output.weight": "Q8_0"})
    weights = decoder_weights(Checkpoint.open(file))
    weights.set_format("q4_0")
    assert weights.format_name == "q4_0+q8_0"
    with pytest.raises(OptionError, match=r"already quantized, in q4_0\+q8_0"):
        weights.set_format("q8_0")


def test_a_folder_stands_for_its_only_model(tiny_target, tmp_path, file):
    gguf_copy(file, tiny_target)
    shutil.copy(file, tmp_path / "mmproj-F16.gguf")
    shutil.copy(tiny_target / "config.json", tmp_path)
    assert Checkpoint.open(tmp_path).path == file
    shutil.copy(file, tmp_path / "other.gguf")
    with pytest.raises(CheckpointError, match=r"matches 2.*model\.gguf, other\.gguf"):
        Checkpoint.open(tmp_path)
    shutil.copy(tiny_target / "model.safetensors", tmp_path)
    assert Checkpoint.open(tmp_path).path == tmp_path


def test_a_split_model_opens_from_any_part_and_needs_them_all(tiny_target, tmp_path, file):
    gguf_copy(file, tiny_target, split_max_tensors=12)
    first, second, last = sorted(tmp_path.iterdir())
    assert Checkpoint.open(tmp_path).fingerprint == Checkpoint.open(last).fingerprint
    assert torch.equal(logits(last), logits(tiny_target))
    second.unlink()
    with pytest.raises(CheckpointError, match=second.name):
        Checkpoint.open(first)
    with pytest.raises(CheckpointError, match="split into 3 files"):
        Checkpoint.open(first.rename(file))


def test_the_layers_for_multi_token_prediction_are_skipped(tiny_target, file):
    metadata = {"llama.block_count": 4, "llama.nextn_predict_layers": 1}
    gguf_copy(
        file, tiny_target, metadata=metadata, tensors={"blk.3.attn_norm.weight": torch.ones(4)}
    )
    assert decoder_weights(Checkpoint.open(file)).model.config.num_hidden_layers == 3


def test_the_source_model_is_named(tiny_target, tmp_path):
    metadata = {"general.name": "Tiny 1B Instruct", "general.source.repo_url": "https://a/b/Tiny"}
    file = gguf_copy(tmp_path / "Other-1B.Q8_0.gguf", tiny_target, metadata=metadata)
    assert Checkpoint.open(file).origins == ("Tiny", "Tiny-1B-Instruct", "Other-1B")


ZEROS = torch.zeros(64, 110, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "Q5_0"}, "has the type Q5_0"),
        ({"kind": "Q4_1"}, "has the type Q4_1"),
        ({"types": {"output_norm.weight": "Q8_0"}}, "output_norm.*has the type Q8_0"),
        (
            {"types": {"blk.0.ffn_up.weight": "Q3_K"}, "tensors": {"blk.0.ffn_up.weight": ZEROS}},
            "ffn_up.*has the type Q3_K",
        ),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, r"missing: model\.layers\.1\.mlp\.up_proj"),
        ({"tensors": {"blk.1.novel.weight": torch.ones(2)}}, r"surplus: blk\.1\.novel"),
        ({"tensors": {"rope_freqs.weight": torch.ones(3)}}, "rope_freqs.weight does not fit"),
        ({"metadata": {"general.architecture": "gemma3"}}, "architecture 'gemma3'"),
        ({"metadata": {"llama.expert_count": 8}}, "expert_count 8"),
        ({"metadata": {"llama.rope.scaling.type": "yarn"}}, "scaling.type 'yarn'"),
        ({"metadata": {"llama.rope.scaling.factor": 4.0}}, "scaling.factor 4.0"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "partial_rotary_factor"),
        ({"metadata": {"llama.block_count": None}}, "block_count is missing"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"llama.attention.head_count": 8}}, "attn_q.*does not match the heads"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 2, 1]}}, "should be of type int"),
    ],
)
def test_what_is_unsupported_or_inconsistent_is_named(tiny_target, file, changes, message):
    gguf_copy(file, tiny_target, **changes)
    with pytest.raises(CheckpointError, match=message):
        decoder_weights(Checkpoint.open(file))


def test_the_header_reads_as_the_gguf_package_reads_it(tiny_target, file):
    metadata = {"a.flags": [True, False], "a.numbers": [0.25, 2.0], "a.text": "é"}
    reader = gguf.GGUFReader(gguf_copy(file, tiny_target, "Q4_0", metadata=metadata))
    values, entries = read_header(file)
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    epsilon = "llama.attention.layer_norm_rms_epsilon"
    assert values == fields | {epsilon: 1e-6}
    assert {name: (e.offset, e.type, list(e.shape[::-1])) for name, e in entries.items()} == {
        t.name: (t.data_offset, t.tensor_type, t.shape.tolist()) for t in reader.tensors
    }


@pytest.mark.parametrize("kept", [0, 3, 30, 2000, -40])
def test_a_truncated_file_is_named(tiny_target, file, kept):
    file.write_bytes(gguf_copy(file, tiny_target).read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.gguf is cut short"):
        Checkpoint.open(file)


def test_a_damaged_header_opens_or_is_explained(tiny_target, file):
    content = gguf_copy(file, tiny_target, "Q4_0").read_bytes()
    end = min(entry.offset for entry in read_header(file)[1].values())
    chance, refused = random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(content)
        damaged[chance.randrange(chance.choice([600, end]))] = chance.choice([0, 1, 9, 65, 255])
        file.write_bytes(damaged)
        try:
            checkpoint = Checkpoint.open(file)
            Tokenizer(checkpoint).encode("Hi")
            decoder_weights(checkpoint)
        except PacelineError:
            refused += 1
    assert 50 < refused < 200
