import copy
import math

import pytest
import torch
import transformers
from dflash.model import DFlashDraftModel
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from paceline.checkpoint.layout import is_dflash
from paceline.errors import CheckpointError, DraftError
from paceline.models.config import DecoderConfig
from paceline.models.dflash_config import DFlashConfig
from support.tiny import draft_config

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 131072,
}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SLIDING, FULL = "sliding_attention", "full_attention"


def target(**changes):
    return DecoderConfig.parse(LLAMA | changes, "the-target")


def draft(generation=2, **changes):
    return DFlashConfig.parse(draft_config(LLAMA, generation, **changes), "the-draft")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"attention_bias": True, "mlp_bias": True}, {"head_dim": 32, "num_key_value_heads": None}],
)
def test_layers_resolve_as_transformers_builds_them(family, changes):
    settings = LLAMA | {"model_type": family} | changes
    config = DecoderConfig.parse(settings, "model")
    with torch.device("meta"):
        reference = transformers.AutoConfig.for_model(**settings)
        layer = transformers.AutoModel.from_config(reference).layers[0]
    attention = layer.self_attn
    assert config.head_dim == attention.head_dim
    assert config.num_key_value_heads == reference.num_key_value_heads
    assert config.rms_norm_eps == reference.rms_norm_eps
    assert config.tie_word_embeddings == reference.tie_word_embeddings
    assert config.qkv_bias == (attention.q_proj.bias is not None)
    assert config.output_bias == (attention.o_proj.bias is not None)
    assert config.mlp_bias == (layer.mlp.up_proj.bias is not None)
    assert config.qk_norm == hasattr(attention, "q_norm")


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_theta": 1e6}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_SCALING},
        {"rope_parameters": LLAMA3_SCALING | {"rope_theta": 5e5, "factor": 8.0}},
    ],
)
def test_rope_frequencies_equal_transformers(rope):
    reference = transformers.AutoConfig.for_model(**LLAMA, **copy.deepcopy(rope), head_dim=128)
    expected = LlamaRotaryEmbedding(reference).inv_freq
    assert torch.equal(target(**rope).rope.inverse_frequencies(128), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral"}, "'mistral'.*Qwen3ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu', but should be 'silu'"),
        ({"model_type": "qwen3_5_moe"}, "'qwen3_5_moe'.*mixture of experts"),
        ({"model_type": "qwen3_5"}, "text_config is missing"),
        ({"rope_parameters": {"frequency_divisors": [1.0]}}, "has 1 entries, but should have 8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor is 0.25"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type is 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        ({"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 1}}, "high_freq_factor is 1"),
        ({"rope_parameters": {FULL: {"rope_theta": 1.0}}}, "differ by layer type"),
        ({"rope_theta": "10000"}, "rope_theta is '10000'"),
        ({"use_sliding_window": True, "max_window_layers": 2}, "no sliding_window"),
        ({"layer_types": [FULL, SLIDING, FULL]}, "sliding_window"),
        ({"layer_types": [FULL, "linear_attention", FULL]}, "'linear_attention'"),
        ({"is_causal": False}, "is_causal is False"),
        ({"head_dim": 20}, "head_dim is 20, but should be a multiple of 8"),
        ({"head_dim": 512}, "head_dim is 512.*256"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3, but should divide"),
        ({"num_hidden_layers": True}, "num_hidden_layers is True"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps is nan"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
    ],
)
def test_unsupported_target_settings_are_refused(changes, message):
    with pytest.raises(CheckpointError, match=f"the-target.*{message}"):
        target(**changes)


@pytest.mark.parametrize(
    "metadata",
    [
        {"auto_map": {"AutoModel": "code.Model"}, "pretraining_tp": 2, "attention_dropout": 0.1},
        {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 1},
        {"sliding_window": 0},
        {"use_sliding_window": True, "max_window_layers": 3},
        {"partial_rotary_factor": 1, "quantization_config": None},
    ],
)
def test_settings_that_change_nothing_are_ignored(metadata):
    assert target(**metadata) == target()


def test_a_table_of_divisors_gives_the_same_frequencies_as_the_scaling_that_it_lists():
    plain, scaled = (
        target(rope_scaling=scaling).rope.inverse_frequencies(16)
        for scaling in (None, LLAMA3_SCALING)
    )
    listed = target(rope_parameters={"frequency_divisors": (plain / scaled).tolist()})
    assert not torch.equal(plain, scaled)
    torch.testing.assert_close(listed.rope.inverse_frequencies(16), scaled, rtol=1e-6, atol=0)


def test_configs_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        target().hidden_size = 1


def test_a_draft_given_as_the_model_is_pointed_out():
    assert not is_dflash(LLAMA)
    with pytest.raises(CheckpointError, match=r"is a DFlash draft.*--draft"):
        DecoderConfig.parse(draft_config(LLAMA), "the-draft")


@pytest.mark.parametrize("generation", [1, 2])
def test_flat_and_nested_drafts_read_alike_and_nested_settings_win(generation):
    nested = draft_config(LLAMA, generation, output_multiplier=0.2, final_logit_softcapping=20)
    flat = nested | nested["dflash_config"]
    del flat["dflash_config"]
    config = DFlashConfig.parse(nested | {"block_size": 3}, "draft")
    assert is_dflash(flat)
    assert config == DFlashConfig.parse(flat, "draft")
    assert (config.block_size, config.target_layer_ids) == (6, (0, 2))
    assert (config.output_multiplier, config.final_logit_softcapping) == (0.2, 20.0)
    assert config.is_dflash2 == (generation == 2)
    parts = (config.conv_kernel_size, config.conv_group_size, config.selector_rank)
    assert parts == ((2, 16, 32) if generation == 2 else (0, 0, 0))
    assert config.selector_top_k == 16


@pytest.mark.parametrize("is_causal", [None, True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sliding_window": 8},
        {"sliding_window": 8, "layer_types": [SLIDING, FULL]},
        {"sliding_window": 8, "use_sliding_window": False},
        {"sliding_window": 8, "layer_types": None, "max_window_layers": 1},
        {"use_sliding_window": True, "layer_types": [FULL, SLIDING]},
    ],
)
def test_windows_and_causality_resolve_as_in_the_authors_package(changes, is_causal):
    settings = draft_config(LLAMA, 1, is_causal=is_causal, **changes)
    config = DFlashConfig.parse(settings, "draft")
    with torch.device("meta"):
        layers = DFlashDraftModel(transformers.Qwen3Config.from_dict(settings)).layers
    assert config.windows == tuple(layer.self_attn.sliding_window for layer in layers)
    assert config.causal == tuple(layer.self_attn.is_causal for layer in layers)


@pytest.mark.parametrize("value", [0, 0.0, -1.0, math.inf, math.nan, True, "1", None])
def test_the_output_multiplier_must_be_positive_and_finite(value):
    with pytest.raises(
        DraftError, match=rf"output_multiplier is {value!r}.*should be.*config\.json"
    ):
        draft(output_multiplier=value)


@pytest.mark.parametrize("value", [1.0, 1, 0.196, 30.0])
def test_any_positive_output_multiplier_loads(value):
    assert draft(output_multiplier=value).output_multiplier == value


@pytest.mark.parametrize("cap", [None, 0, -1.0])
def test_a_cap_that_is_not_positive_is_off(cap):
    assert draft(final_logit_softcapping=cap).final_logit_softcapping is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 1}, "block_size is 1"),
        ({"block_size": 65}, "block_size is 65"),
        ({"block_size": 6.0}, "block_size is 6.0"),
        ({"mask_token_id": 288}, "mask_token_id is 288"),
        ({"mask_token_id": -1}, "mask_token_id is -1"),
        ({"target_layer_ids": []}, r"target_layer_ids is \[\]"),
        ({"target_layer_ids": [-1]}, r"target_layer_ids is \[-1\]"),
        ({"target_layer_ids": [0, True]}, r"target_layer_ids\[1\] is True"),
        ({"conv_group_size": 24}, "conv_group_size is 24"),
        ({"conv_kernel_size": 0}, "conv_kernel_size is 0"),
        ({"selector_top_k": 289}, "selector_top_k is 289"),
        ({"input_embedding_scale": 0}, "input_embedding_scale is 0"),
        ({"final_logit_softcapping": math.inf}, "final_logit_softcapping is inf"),
        ({"layer_types": [FULL]}, "layer_types has 1 entries"),
        ({"sliding_window": -4}, "sliding_window is -4"),
        ({"is_causal": "no"}, "is_causal is 'no'"),
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"architectures": ["Eagle3"]}, "'Eagle3'"),
        ({"dflash_config": 3}, "dflash_config is 3"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_unsupported_draft_settings_are_refused(changes, message):
    with pytest.raises(DraftError, match=f"the-draft.*{message}"):
        draft(**changes)


@pytest.mark.parametrize("name", ["target_layer_ids", "mask_token_id", "selector_rank"])
def test_required_draft_settings_are_never_guessed(name):
    settings = draft_config(LLAMA)
    del settings["dflash_config"][name]
    with pytest.raises(DraftError, match=f"{name} is missing"):
        DFlashConfig.parse(settings, "draft")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("name", "neutral", "active"),
    [
        ("causal", False, True),
        ("use_swa", False, True),
        ("swa_window_size", None, 64),
        ("attention_sink_bias", False, True),
        ("attention_value_scale", 1, 0.5),
        ("sample_from_anchor", False, True),
        ("is_neox_style", True, False),
        ("logit_scale", 1.0, 2.0),
        ("target_hidden_size", 64, 128),
        ("draft_vocab_size", 288, 100),
        ("eagle_aux_hidden_state_layer_ids", [1, 3], [0, 2]),
    ],
)
def test_vllm_extras_pass_only_where_they_change_nothing(name, neutral, active, nested):
    settings = draft_config(LLAMA)
    level = settings["dflash_config"] if nested else settings
    level[name] = neutral
    assert DFlashConfig.parse(settings, "draft") == draft()
    level[name] = active
    with pytest.raises(DraftError, match=f"{name} is"):
        DFlashConfig.parse(settings, "draft")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "width.*128.*64"),
        ({"vocab_size": 300}, "vocabulary.*300.*288"),
        ({"num_target_layers": 4}, "layer count.*4.*3"),
        ({"num_target_layers": None, "target_layer_ids": [0, 3]}, r"\[0, 3\].*0 to 2"),
    ],
)
def test_a_draft_for_another_target_names_the_mismatch(changes, message):
    draft().check_fits(target(), "the-draft")
    with pytest.raises(DraftError, match=f"the-draft.*{message}"):
        draft(**changes).check_fits(target(), "the-draft")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@given(JSON_VALUES)
def test_no_value_of_any_setting_causes_anything_but_a_refusal(value):
    flat = draft_config(LLAMA, sliding_window=8)
    flat |= flat.pop("dflash_config")
    for kind, valid in ((DecoderConfig, LLAMA), (DFlashConfig, flat)):
        for name in [*flat, "dflash_config", "rope_scaling"]:
            try:
                outcome = kind.parse(valid | {name: value}, "source")
            except (CheckpointError, DraftError) as error:
                outcome = str(error)
            assert isinstance(outcome, kind) or "source" in outcome
