import re
from functools import partial
from pathlib import Path

import pytest
import torch

from support.cuda import DEVICE, NATIVE, ON_GPU, load_on

TOY = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "eos_token_id": 258,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of the dflash package's calls
def test_the_gpu_benchmark_runs_on_a_toy_nvfp4_hybrid(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import gpu
    from gpu_models import HYBRID, with_draft

    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    pair = with_draft(HYBRID | TOY, [0], num_attention_heads=1, num_key_value_heads=1)
    pair.draft["dflash_config"] |= {"selector_top_k": 2}
    sizes = {"context": 2, "prefill": 3, "reply": 4, "accepted": 2, "repeats": 0}
    bench = gpu.Bench(DEVICE, 1e6, load=partial(load_on, NATIVE), **sizes)
    bench.time_peers(pair, *bench.time_paceline(pair, nvfp4=True))
    printed = capsys.readouterr().out
    assert re.findall(r"acceptance length of (\S+)", printed) == ["3.00"] * 2
    assert "nvfp4" in printed
    assert printed.count("as fast") == 2
