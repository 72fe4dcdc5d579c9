import inspect
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from paceline.backends.batch import Place, Span
from paceline.checkpoint.formats import dequantize, quantize
from paceline.checkpoint.source import Checkpoint
from paceline.text.tokenizer import Tokenizer
from support.cpu import FORMS, REFERENCE, cpu_backend
from support.models import TargetRunner, random_tokens, transformers_model
from support.ops import noise, results
from support.published import QWEN3_8_27B
from support.tiny import edit_json, make_target

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
AWKWARD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3, "vocab_size": 301}
# BF16 is slow on most processors, and no more exact later on, so this many tokens set the bar.
OPENING = 32
MODELS = {
    "llama": {},
    "llama-3-rope": {"rope_parameters": LLAMA_3_ROPE, "dtype": torch.bfloat16},
    "llama-tied": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "llama-awkward": {**AWKWARD, "num_key_value_heads": 1, "dtype": torch.bfloat16},
    "llama-ungrouped": {"num_key_value_heads": 4, "rms_norm_eps": 0.1},
    "qwen2": {"architecture": "qwen2", "dtype": torch.bfloat16},
    "qwen2-tied-shards": {"architecture": "qwen2", "tie_word_embeddings": True, "shards": True},
    "qwen3": {"architecture": "qwen3", "dtype": torch.float16},
    "qwen3-biases-shards": {"architecture": "qwen3", "attention_bias": True, "shards": True},
    "qwen3-sliding": {
        "architecture": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "hybrid": {"architecture": "qwen3_5", "dtype": torch.bfloat16},
    "hybrid-tied": {"architecture": "qwen3_5", "tie_word_embeddings": True, "rms_norm_eps": 0.1},
    "hybrid-text-biases": {
        "architecture": "qwen3_5_text",
        "attention_bias": True,
        "linear_conv_kernel_dim": 2,
    },
    "hybrid-published-heads": {
        "architecture": "qwen3_5",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": QWEN3_8_27B["text_config"]["rope_parameters"],
    },
    "muse": {"architecture": "muse_glimmer", "dtype": torch.bfloat16},
    "muse-unusual": {
        "architecture": "muse_glimmer",
        "attention_bias": True,
        "rms_norm_eps": 0.1,
        "post_norm_eps": 0.3,
        "layer_rope_theta": [0, 10000.0, 0, 10000.0],
    },
}


def log_probabilities(model, tokens, last=0):
    return model(torch.tensor([tokens]), logits_to_keep=last).logits[0].float().log_softmax(1)


def errors(logits, truth):
    return (logits.log_softmax(1) - truth).abs()


def bf16_error(folder, tokens, truth):
    bf16 = log_probabilities(transformers_model(folder, torch.bfloat16), tokens)
    return (bf16 - truth).abs().mean()


def check_against_transformers(folder, tokens):
    truth = log_probabilities(transformers_model(folder), tokens)
    assert errors(TargetRunner(folder, REFERENCE, tokens=4096).logits(tokens), truth).max() < 1e-3
    cpu = errors(TargetRunner(folder, cpu_backend(), tokens=4096).logits(tokens), truth)
    assert cpu.mean() <= bf16_error(folder, tokens[:OPENING], truth[:OPENING])
    assert cpu.max() < 0.03  # a mean could hide one wrong row


@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_match_transformers(tmp_path, name):
    folder = make_target(tmp_path, **MODELS[name])
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shards" in name)
    check_against_transformers(folder, random_tokens(210))


@pytest.mark.parametrize("name", ["llama-3-rope", "qwen2", "qwen3", "hybrid", "muse"])
def test_log_probabilities_match_transformers_far_into_the_context(tmp_path, name):
    check_against_transformers(make_target(tmp_path, **MODELS[name]), random_tokens(2100))


def test_a_head_that_is_stored_is_used_even_if_the_config_ties_it(target_copy):
    edit_json(target_copy / "config.json", tie_word_embeddings=True)
    check_against_transformers(target_copy, random_tokens(20))


def test_mixed_types_and_stored_rope_frequencies_load(target_copy):
    file = target_copy / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if "k_proj" in name or "norm" in name]:
        tensors[name] = tensors[name].bfloat16()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = noise(8)
    save_file(tensors, file, metadata={"format": "pt"})
    check_against_transformers(target_copy, random_tokens(20))


def test_a_real_model_matches_transformers_past_2000_tokens(smollm):
    checkpoint, start, last = Checkpoint.open(smollm), OPENING, 64
    tokens = Tokenizer(checkpoint).encode(inspect.getsource(textwrap))[:2080]
    assert len(tokens) == 2080
    model = transformers_model(checkpoint.folder)
    opening = log_probabilities(model, tokens[:start])
    truth = torch.cat([opening, log_probabilities(model, tokens, last)])
    del model
    bar = bf16_error(checkpoint.folder, tokens[:start], opening)

    def errors_of(backend):
        runner = TargetRunner(smollm, backend, tokens=len(tokens))
        pages, rows = runner.new_pages(len(tokens)), runner.limits.rows
        first, skipped = runner.feed(pages, tokens[:start]), tokens[:-last]
        for at in range(start, len(skipped), rows):
            runner.run(Span.chunk(Place(pages), at, skipped[at : at + rows], output=False))
        return errors(torch.cat([first, runner.feed(pages, tokens[-last:], len(skipped))]), truth)

    assert errors_of(REFERENCE).max() < 1e-3
    for part in errors_of(cpu_backend()).split([start, last]):
        assert part.mean() <= bar


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0"])
@pytest.mark.parametrize("form", FORMS)
def test_quantized_models_match_their_dequantized_weights(tiny_target, form, quantization):
    model, tokens = transformers_model(tiny_target), random_tokens(100)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(dequantize(quantize(module.weight, quantization)))
    truth = log_probabilities(model, tokens)
    reference, cpu = (
        TargetRunner(tiny_target, backend, quantization)
        for backend in (REFERENCE, cpu_backend(form))
    )
    assert errors(reference.logits(tokens), truth).max() < 1e-3
    # Inputs rounded to 8 bits cost about 0.04 here, as q8_0's weights do; q4_0's cost 0.6.
    in_bytes = cpu.model.lm_head.weight.layout.inputs == "int8"
    assert errors(cpu.logits(tokens), truth).mean() < (0.06 if in_bytes else 0.002)


def test_taps_are_the_outputs_of_their_layers_in_the_order_asked_for(tiny_target, backend):
    model, tokens, seen = transformers_model(tiny_target), random_tokens(30), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output[0]))
    model(torch.tensor([tokens]))
    runner = TargetRunner(tiny_target, backend, tap_layers=(2, 0, 1))
    _, *taps = results(runner.program, Span.chunk(runner.new_place(30), 0, tokens, output=True))
    assert_close(taps, [seen[2], seen[0], seen[1]], rtol=0, atol=0.01)
