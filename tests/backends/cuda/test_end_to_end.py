import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from paceline.backends.cuda.backend import CudaBackend
from paceline.llm import LLM
from paceline.sampling.params import SamplingParams
from support.cuda import NATIVE, OLD, load_on, needs_gpu
from support.engines import load
from support.tiny import make_draft, make_target

# With repeats, so that lookup has guesses; long enough for a second split of the keys.
PROMPT = list(b"the quick brown fox jumps over the lazy dog, and the quick cat naps. " * 4)


def settings(max_tokens, **more):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **{"temperature": 0} | more)


@needs_gpu
@pytest.mark.parametrize(
    ("architecture", "dtype", "tolerance"),
    [
        ("llama", torch.float32, 0.02),
        ("qwen2", torch.float16, 0.04),
        ("qwen3", torch.bfloat16, 0.2),
    ],
)
def test_log_probabilities_match_transformers(tmp_path, architecture, dtype, tolerance):
    folder = make_target(tmp_path, architecture, dtype)
    llm = LLM(folder, draft="none")
    [reply] = llm.generate(PROMPT, settings(20, logprobs=3))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + reply.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    assert llm.description.backend == "cuda"
    for found, expected in zip(reply.logprobs, logits.log_softmax(1).tolist(), strict=True):
        assert found == pytest.approx({token: expected[token] for token in found}, abs=tolerance)


@needs_gpu
@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    ("architecture", "card", "quantization"),
    [
        *(("qwen3", NATIVE, quantization) for quantization in (None, "q8_0", "q4_0")),
        ("qwen3", OLD, None),
        ("qwen3_5", NATIVE, None),
        ("muse_glimmer", NATIVE, None),
    ],
)
def test_no_draft_batch_or_chunking_changes_a_bit(
    tmp_path, monkeypatch, architecture, card, quantization, temperature
):
    shapes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    target = make_target(tmp_path / "target", architecture, torch.bfloat16, **shapes)
    dflash = make_draft(tmp_path / "draft", target, sliding_window=40, is_causal=False)
    params, prompt = settings(40, logprobs=5, temperature=temperature, seed=1), PROMPT[:240]

    def reply(draft, others=(), **options):
        llm = load_on(card, target, draft, quantization, **options)
        completion = llm.generate([*others, prompt], params)[-1]
        return completion.logprobs, completion.stats

    plain, _ = reply("none")
    assert reply("none", others=[PROMPT[3:], [1, 2, 3]] * 10)[0] == plain
    for draft in (dflash, target) if architecture == "qwen3" else (dflash,):
        assert reply(draft)[0] == plain
        chain, stats = reply(draft, speculative_config={"num_speculative_tokens": 5})
        assert chain == plain
        assert stats.drafted > 0
        assert draft is dflash or stats.accepted == stats.drafted  # it is right about itself
    monkeypatch.setattr(CudaBackend, "step_rows", 37)
    assert reply("none")[0] == plain


def test_a_dflash2_draft_scores_as_in_the_reference(tmp_path):
    target = make_target(tmp_path / "target", "qwen3", num_hidden_layers=1)
    draft = make_draft(tmp_path / "draft", target, num_hidden_layers=1, selector_top_k=4)

    def first_lattice(llm):
        drafter, lattices = llm.engine.speculator.drafter, []
        program = drafter.program
        drafter.program = lambda batch: lattices.append(program(batch)) or lattices[-1]
        llm.generate(PROMPT[:3], settings(3))
        return [part.cpu() for part in lattices[0]]

    # This method's rounds bring the lattice to the host.
    config = {"num_speculative_tokens": 1, "draft_sample_method": "probabilistic"}
    found = first_lattice(load_on(OLD, target, draft, speculative_config=config))
    expected = first_lattice(load(target, draft, config, backend="reference"))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


def test_a_bf16_target_beyond_fp16s_range_keeps_its_answer(tmp_path):
    shapes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    target = make_target(tmp_path, dtype=torch.bfloat16, **shapes)
    tensors = load_file(target / "model.safetensors")
    for name in tensors:  # the residual stream, the MLP's inner values, and weights themselves
        if name.split(".")[-2] in ("embed_tokens", "o_proj", "up_proj"):
            tensors[name] = tensors[name] * 2.0**20
    save_file(tensors, target / "model.safetensors")
    # The switch is the draft's alone.
    ours = load_on(OLD, target, "none", speculative_config={"bf16_emulation": False})
    found, expected = (
        llm.generate(PROMPT[:2], settings(2, logprobs=3))[0].logprobs
        for llm in (ours, load(target, backend="reference"))
    )
    assert found == [pytest.approx(row, abs=0.02) for row in expected]
