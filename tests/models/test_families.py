"""The configs and tensor names of the hybrid and of Muse-Glimmer."""

import copy
import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError
from paceline.models.cache import Cache, Room
from paceline.models.config import DecoderConfig
from paceline.models.decoder import Decoder
from paceline.models.decoder_weights import decoder_weights, multimodal_name
from paceline.models.weights import checkpoint_layout
from support.cpu import REFERENCE
from support.published import MUSE_30B, QWEN3_8_27B
from support.tiny import auto_class, make_target

PUBLISHED = {"qwen": QWEN3_8_27B, "muse": MUSE_30B}


def parse(name, **changes):
    config = PUBLISHED[name]
    return DecoderConfig.parse(config | {"text_config": config["text_config"] | changes}, name)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_the_tensors_that_transformers_builds(name):
    stored = transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))
    with torch.device("meta"):
        ours, theirs = Decoder(parse(name)), auto_class(stored.model_type).from_config(stored)
    shapes = {
        multimodal_name(part): shape
        for parts in checkpoint_layout(ours).values()
        for part, shape in parts.items()
    }
    assert shapes == {
        part: tuple(tensor.shape)
        for part, tensor in theirs.named_parameters()
        if not part.startswith("model.vis")
    }
    assert DecoderConfig.parse(stored.to_dict(), name) == ours.config


@pytest.mark.parametrize("name", PUBLISHED)
def test_absent_settings_take_the_defaults_of_transformers(name):
    kind = PUBLISHED[name]["model_type"]
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 8, "vocab_size": 9}
    least = {"model_type": kind, "text_config": sizes | {"num_hidden_layers": 6}}
    whole = transformers.AutoConfig.for_model(**copy.deepcopy(least)).to_dict()
    assert DecoderConfig.parse(least, name) == DecoderConfig.parse(whole, name)


def test_the_published_layer_patterns():
    qwen, muse = parse("qwen"), parse("muse")
    assert set(range(64)) - set(qwen.recurrent_layers) == set(range(3, 64, 4))
    assert (qwen.is_recurrent, muse.is_recurrent) == (True, False)
    assert len(qwen.rope.inverse_frequencies(qwen.head_dim)) == 32
    assert muse.windows == (2048, 2048, 2048, None) * 13
    assert muse.unrotated_layers == tuple(range(3, 52, 4))


def test_rollback_of_seven_draft_tokens_takes_under_a_quarter_of_a_state():
    rooms = Room(0, 0, states=1), Room(0, 0, rows=8)
    state, record = (Cache.size(REFERENCE, parse("qwen"), room) for room in rooms)
    assert state == 48 * (48 * 128 * 128 + 3 * 10240) * 4
    assert 0 < record < state / 4


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_cache_takes_the_size_that_was_planned(name):
    config, room = parse(name, num_hidden_layers=4), Room(3, 2, states=2, rows=5)
    cache = Cache(REFERENCE, config, room)
    tensors = [*cache.paged.values(), *(cache.layers[i].record for i in config.recurrent_layers)]
    tensors += [cache.states] if config.is_recurrent else []
    assert sum(tensor.nbytes for tensor in tensors) == Cache.size(REFERENCE, config, room)


def test_the_query_scale_of_an_early_conversion_means_the_same():
    assert parse("muse", qk_scale_factor=43.784) == parse("muse")
    assert parse("muse", qk_scale_factor=4.0).query_scale == 4


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen", {"linear_num_key_heads": 5}, "linear_num_key_heads is 5, but should divide"),
        ("qwen", {"linear_value_head_dim": 100}, "linear_value_head_dim is 100"),
        ("qwen", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ("qwen", {"layer_types": ["sliding_attention"] * 64}, "'sliding_attention'"),
        ("qwen", {"layer_types": ["linear_attention"]}, "layer_types has 1 entries"),
        ("qwen", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("qwen", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "factor is 0.1.*even"),
        ("qwen", {"rope_parameters": {"partial_rotary_factor": 2.0}}, "factor is 2.0"),
        ("muse", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("muse", {"layer_rope_theta": [1e4] * 52}, "layer_rope_theta should be 0 or"),
        ("muse", {"layer_rope_theta": [0]}, "layer_rope_theta.*for each"),
        ("muse", {"layer_types": ["linear_attention"] * 52}, "'linear_attention'"),
        ("muse", {"sliding_window": None}, "no sliding_window"),
        ("muse", {"final_logit_softcapping": 0}, "final_logit_softcapping is 0"),
        ("muse", {"output_multiplier": math.inf}, "output_multiplier is inf"),
    ],
)
def test_unsupported_settings_are_refused(name, changes, message):
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        parse(name, **changes)


@settings(max_examples=25)
@given(
    st.none() | st.booleans() | st.integers() | st.floats() | st.lists(st.integers(), max_size=2)
)
def test_no_value_of_any_setting_causes_anything_but_a_refusal(value):
    for name, config in PUBLISHED.items():
        for setting in [*config["text_config"], "layer_types", "layer_rope_theta"]:
            try:
                outcome = parse(name, **{setting: value})
            except CheckpointError as error:
                outcome = str(error)
            assert isinstance(outcome, DecoderConfig) or name in outcome


def test_only_the_vision_tower_and_the_models_own_draft_are_skipped(tmp_path):
    file = make_target(tmp_path, "qwen3_5") / "model.safetensors"
    tensors = load_file(file) | {"mtp.fc.weight": torch.zeros(2, 2)}
    tensors["model.language_model.visual.pos_embed.weight"] = torch.zeros(2, 2)
    assert any(name.startswith("model.visual.") for name in tensors)
    save_file(tensors, file)
    decoder_weights(Checkpoint.open(tmp_path))
    tensors["model.audio.weight"] = tensors.pop("model.language_model.layers.0.linear_attn.A_log")
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=r"missing: .*A_log\n  surplus: model.audio.weight\n"):
        decoder_weights(Checkpoint.open(tmp_path))


def test_a_text_only_hybrid_may_keep_its_multimodal_architecture():
    text = QWEN3_8_27B["text_config"] | {"architectures": QWEN3_8_27B["architectures"]}
    assert DecoderConfig.parse(text, "text") == DecoderConfig.parse(QWEN3_8_27B, "whole")


def test_the_decay_and_strength_projections_are_never_quantized(tmp_path):
    weights = decoder_weights(Checkpoint.open(make_target(tmp_path, "qwen3_5")))
    weights.set_format("q4_0")
    kept = {name for name, source in weights.matrices.items() if source.format is None}
    assert kept == {f"model.layers.{i}.linear_attn.gates_proj.weight" for i in (0, 2, 3)}
