"""The configs of published drafts, at their real sizes."""

import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from paceline.checkpoint.layout import is_dflash
from paceline.errors import CheckpointError, DraftError
from paceline.models.config import DecoderConfig
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import checkpoint_layout
from support.published import QWEN3_8_27B

SLIDING, FULL = "sliding_attention", "full_attention"
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
Z_LAB = HEADS | {"model_type": "qwen3", "num_hidden_layers": 5, "attention_bias": False}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


def sizes(hidden, inner, vocabulary):
    return {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}


def rope(theta):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


def block(size, mask, taps):
    return {"block_size": size, "mask_token_id": mask, "target_layer_ids": taps}


def windowed(window, kinds):
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


QWEN3_8 = {
    **Z_LAB | sizes(5120, 17408, 248320) | rope(1e7) | windowed(2048, [SLIDING] * 5),
    "architectures": ["DFlash2DraftModel"],
    "num_target_layers": 64,
    "is_causal": False,
    "dflash_config": block(8, 248070, [5, 19, 33, 47, 61]) | SECOND,
}
MUSE_SCALE = {"output_multiplier": 0.19611613513818404, "final_logit_softcapping": 20.0}
MUSE_DFLASH2 = {
    **QWEN3_8 | sizes(6656, 19968, 202048) | rope(5e5),
    "num_target_layers": 52,
    "dflash_config": block(16, 201818, [1, 13, 25, 37, 49]) | SECOND | MUSE_SCALE,
}
QWEN3_5 = {
    **Z_LAB | sizes(2560, 9216, 248320) | rope(1e7) | windowed(4096, [*[SLIDING] * 5, FULL]),
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 6,
    "tie_word_embeddings": True,
    "dflash_config": block(16, 248077, [1, 5, 9, 13, 17, 21, 25, 29]),
}
LLAMA3_1 = {
    **Z_LAB | sizes(4096, 12288, 128256),
    "architectures": ["DFlashDraftModel"],
    "block_size": 10,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
    "layer_types": [FULL] * 5,
    "dflash_config": {"mask_token_id": 128002, "target_layer_ids": [1, 8, 15, 22, 29]},
}
ASSISTANT = transformers.MuseGlimmerAssistantConfig().to_dict()
SPECULATORS = {
    "speculators_model_type": "dflash",
    "architectures": ["DFlashSpeculator"],
    "transformer_layer_config": {
        **Z_LAB | sizes(4096, 12288, 151936) | rope(1e6),
        **windowed(2048, [*[SLIDING] * 4, FULL]),
    },
    "aux_hidden_state_layer_ids": [2, 10, 18, 26, 34],
    "mask_token_id": 151669,
}
TARGET = {"model_type": "llama", "num_hidden_layers": 52, **HEADS, **sizes(6656, 64, 300000)}


def parse(config, target=None):
    return DFlashConfig.parse(config, "the-draft", target and DecoderConfig.parse(target, "target"))


def shapes(config):
    with torch.device("meta"):
        layout = checkpoint_layout(DFlash(parse(config)))
    return [shape for parts in layout.values() for shape in parts.values()]


def test_the_draft_for_qwen3_8_fits_it_and_has_its_published_size():
    assert parse(QWEN3_8, QWEN3_8_27B).is_dflash2
    assert len(shapes(QWEN3_8)) == 81
    assert sum(map(math.prod, shapes(QWEN3_8))) == 1_924_404_480


def test_the_assistant_has_the_tensors_and_defaults_of_transformers():
    with torch.device("meta"):
        model = transformers.MuseGlimmerAssistantModel(transformers.MuseGlimmerAssistantConfig())
    assert sorted(shapes(ASSISTANT)) == sorted(tuple(each.shape) for each in model.parameters())
    assert parse({"model_type": "muse_glimmer_assistant"}) == parse(ASSISTANT)


@pytest.mark.parametrize(
    ("config", "block_size", "last_tap", "theta", "windows", "causal"),
    [
        (QWEN3_8, 8, 61, 1e7, [2048] * 5, [False] * 5),
        (MUSE_DFLASH2, 16, 49, 5e5, [2048] * 5, [False] * 5),
        (QWEN3_5, 16, 29, 1e7, [*[4096] * 5, None], [*[True] * 5, False]),
        (LLAMA3_1, 10, 29, 1e6, [None] * 5, [False] * 5),
        (ASSISTANT, 16, 49, 5e5, [2049] * 5, [False] * 5),
        (SPECULATORS, 8, 33, 1e6, [*[2049] * 4, None], [*[True] * 4, False]),
    ],
)
def test_published_configs_are_read(config, block_size, last_tap, theta, windows, causal):
    draft = parse(config)
    assert (draft.block_size, draft.target_layer_ids[-1]) == (block_size, last_tap)
    assert (draft.rope.rope_theta, [*draft.windows], [*draft.causal]) == (theta, windows, causal)
    assert draft.head_size == (32000 if config is SPECULATORS else draft.vocab_size)
    assert is_dflash(config)
    with pytest.raises(CheckpointError, match="is a DFlash draft"):
        DecoderConfig.parse(config, "the-draft")


def test_the_assistant_takes_its_vocabulary_from_a_target_that_it_fits():
    assert parse(ASSISTANT, TARGET).vocab_size == 300000
    with pytest.raises(DraftError, match="mask_token_id is 201818"):
        parse(ASSISTANT, TARGET | {"vocab_size": 1000})
    with pytest.raises(DraftError, match="layers are 0 to 48"):
        parse(ASSISTANT, TARGET | {"num_hidden_layers": 49})


def layers(**changes):
    return {"transformer_layer_config": SPECULATORS["transformer_layer_config"] | changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speculators_model_type": "dspark"}, "speculators_model_type is 'dspark'"),
        ({"speculators_model_type": "dflash2"}, "draft_vocab_size is 32000, but should be vocab"),
        ({"draft_vocab_size": 151937}, "draft_vocab_size is 151937"),
        ({"aux_hidden_state_layer_ids": [0, 2]}, r"aux_hidden_state_layer_ids\[0\] is 0"),
        ({"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids is None"),
        ({"mask_token_id": None}, "mask_token_id is None"),
        ({"target_hidden_size": 5120}, "target_hidden_size is 5120"),
        ({"sample_from_anchor": 1}, "sample_from_anchor is 1"),
        (layers(model_type="gemma3"), "model_type is 'gemma3'"),
        (layers(hidden_act="gelu"), "hidden_act is 'gelu'"),
        (layers(partial_rotary_factor=0.25), "partial_rotary_factor is 0.25"),
    ],
)
def test_unsupported_speculators_settings_are_refused(changes, message):
    with pytest.raises(DraftError, match=f"the-draft.*{message}"):
        parse(SPECULATORS | changes)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@given(SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.just("type"), SCALARS))
def test_no_value_of_any_setting_causes_anything_but_a_refusal(value):
    configs = [ASSISTANT | {name: value} for name in ASSISTANT]
    configs += [SPECULATORS | {name: value} for name in [*SPECULATORS, "draft_vocab_size"]]
    configs += [SPECULATORS | layers(**{n: value}) for n in SPECULATORS["transformer_layer_config"]]
    for config in configs:
        try:
            outcome = parse(config)
        except DraftError as error:
            outcome = str(error)
        assert isinstance(outcome, DFlashConfig) or "the-draft" in outcome
