import pytest

from paceline import LLM
from paceline.errors import OptionError

BAD_OPTIONS = {
    "model": ["", None, 3],
    "draft": ["", None, False],
    "quantization": ["q5_0", 8],
    "device": [0, "tpu"],
    "speculative_config": ['{"lookup": false}', []],
    "tensor_parallel_size": [0, 65, True],
    "max_model_len": [1, "64", 64.0, 4097],
    "threads": [0, True, 1025],
    "kv_cache_memory_bytes": [0, "1GB"],
    "backend": ["numpy"],
    "max_num_seqs": [0, 1025],
}
BAD_SETTINGS = {
    "model": ["", 3],
    "method": ["eagle"],
    "revision": ["", 3],
    "num_speculative_tokens": [0, 63, True, "3"],
    "lookup": ["false", 0],
    "draft_sample_method": ["random"],
    "rejection_sample_method": ["synthetic", "block"],
    "bf16_emulation": [0],
    "num_speculative_token": [3],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_a_bad_option_is_refused_by_name(tiny_target, name):
    for value in BAD_OPTIONS[name]:
        with pytest.raises(OptionError, match=name):
            LLM(**{"model": tiny_target, name: value})


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_speculative_setting_is_refused_by_name(tiny_target, name):
    for value in BAD_SETTINGS[name]:
        with pytest.raises(OptionError, match=f"speculative_config.*{name}"):
            LLM(tiny_target, speculative_config={name: value})
