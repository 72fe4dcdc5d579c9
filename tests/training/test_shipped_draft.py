from paceline.checkpoint.source import Checkpoint
from paceline.loading.known_pairs import built_in_folder
from paceline.models.dflash_config import DFlashConfig
from paceline.training.card import render_card
from paceline.training.run_folder import CARD, CURVE, RunFolder
from paceline.training.shape import has_copying_heads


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
