from paceline import SamplingParams
from paceline.checkpoint.source import Checkpoint
from paceline.loading.known_pairs import built_in_folder
from paceline.models.dflash_config import DFlashConfig
from paceline.training.card import render_card
from paceline.training.run_folder import CARD, CURVE, RunFolder
from paceline.training.shape import has_copying_heads
from support.engines import load

QUESTIONS = [
    "Write a Python function that merges two sorted lists.",
    "A baker sells 12 loaves a day at 3 dollars each. How much does she earn in a week?",
    "Why do leaves change colour in autumn?",
]


def test_the_shipped_draft_is_a_small_run_that_can_be_resumed():
    folder = built_in_folder()
    record = RunFolder(folder).read_record()
    assert record.target == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert record.init is None
    assert has_copying_heads(DFlashConfig.parse(Checkpoint.open(folder).config, "shipped"))
    assert sum(file.stat().st_size for file in folder.iterdir()) < 25e6


def test_its_card_tells_of_these_weights_and_credits_the_prompts():
    folder = built_in_folder()
    card = (folder / CARD).read_text()
    assert card == render_card(RunFolder(folder).read_record(), CURVE)
    assert all(word in card for word in ("Self-Instruct", "Apache-2.0", "GSM8K", "MIT"))


def test_it_guesses_the_real_models_answers_and_changes_none(smollm):
    llm = load(smollm, "built-in", {"num_speculative_tokens": 5}, quantization="q8_0")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    params = SamplingParams(max_tokens=48, temperature=0)
    drafted, plain = (each.chat(chats, params) for each in (llm, llm.without_draft()))
    assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
    guessable = sum(len(reply.token_ids) - 1 for reply in drafted)
    assert guessable / sum(reply.stats.rounds for reply in drafted) > 1.85
