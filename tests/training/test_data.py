import logging
from random import Random

import numpy as np
import pytest
import torch

from paceline.checkpoint.source import Checkpoint
from paceline.errors import PacelineError
from paceline.models.config import DecoderConfig
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.text.prompt_file import Prompt
from paceline.text.tokenizer import Tokenizer
from paceline.training.conversations import Conversations
from paceline.training.examples import Example, ExampleBuffer
from paceline.training.prompting import Prompter
from paceline.training.shape import new_draft_config
from paceline.training.topics import Seed
from support.tiny import CHAT_TEMPLATE, MASK, TURN_START, edit_json, read_json, write_tokenizer


def prompter_of(folder):
    return Prompter(Tokenizer(Checkpoint.open(folder)))


def answered_prompts(make_script, prompter, conversations=300):
    """The text of each prompt that is answered, by a model that only ever writes dots."""
    texts = []
    for index in range(conversations):
        script, reply = make_script(Random(index)), None
        try:
            while True:
                request = script.send(reply)
                reply = list(b"." * max(2, request.params.min_tokens))
                texts += [prompter.tokenizer.decode(request.prompt)] * request.is_answer
        except StopIteration:
            pass
    return texts


def example_of(length, answer):
    top = torch.zeros(answer, 2)
    return Example([0] * length, torch.zeros(length - 1, 4), top.long(), top)


def test_the_model_is_asked_to_go_on_with_the_users_turn(tiny_target):
    request = prompter_of(tiny_target).invention([], Seed("Why"), Random(0))
    assert request.prompt == [TURN_START, *b"user\nWhy"]


def test_conversations_cover_long_prompts_code_turns_languages_and_thinking(
    target_copy, small_recipe
):
    thinking = "{% if enable_thinking %}<think>{% endif %}"
    write_tokenizer(target_copy, chat_template=CHAT_TEMPLATE + thinking)
    prompter = prompter_of(target_copy)
    texts = answered_prompts(Conversations(prompter, [], small_recipe, 2048).training, prompter)
    assert any(len(text) > 800 for text in texts)
    assert any(text.count("user\n") > 1 for text in texts)
    assert any(not text.isascii() for text in texts)
    assert any("Python" in text for text in texts)
    assert 0.3 < np.mean([text.endswith("<think>") for text in texts]) < 0.7


def test_the_users_held_out_prompts_are_never_trained_on(tiny_target, small_recipe):
    prompter = prompter_of(tiny_target)
    prompts = [Prompt.from_text(f"mine #{index}#") for index in range(60)]
    conversations = Conversations(prompter, prompts, small_recipe, 2048)
    training, held_out = (
        {text.split("#")[1] for text in answered_prompts(script, prompter) if "mine" in text}
        for script in (conversations.training, conversations.held_out)
    )
    assert len(training) > 30
    assert len(held_out) == 3
    assert not training & held_out


def test_prompts_that_do_not_fit_are_reported(tiny_target, small_recipe, caplog):
    prompter, long = prompter_of(tiny_target), Prompt.from_text("x" * 200)
    with caplog.at_level(logging.WARNING, "paceline"):
        Conversations(prompter, [long, Prompt.from_text("short")], small_recipe, 100)
    assert "1 of the 2 prompts are longer" in caplog.text
    with pytest.raises(PacelineError, match="--max-model-len"):
        Conversations(prompter, [long], small_recipe, 100)


def test_a_model_that_never_answers_is_reported(run_training, target_copy, tmp_path):
    edit_json(target_copy / "generation_config.json", eos_token_id=list(range(1, 288)))
    with pytest.raises(PacelineError, match="no answer of two tokens"):
        run_training(tmp_path / "run", target_copy, steps=1)


def test_the_buffer_keeps_only_its_newest_tokens():
    buffer = ExampleBuffer(capacity=100, vocab_size=4)
    examples = [example_of(30, 10) for _ in range(50)]
    for example in examples:
        buffer.add(example)
    assert list(buffer.examples) == examples[-3:]


def test_anchors_are_drawn_all_over_the_answer_and_nowhere_else():
    buffer, random = ExampleBuffer(capacity=1000, vocab_size=4), np.random.default_rng(0)
    for _ in range(5):
        buffer.add(example_of(30, 13))
    draws = [buffer.draw(8, 0.25, random) for _ in range(30)]
    assert {sum(len(each.anchors) for each in drawn) for drawn in draws} == {8}
    assert {at for drawn in draws for each in drawn for at in each.anchors} == set(range(17, 29))


def test_the_mask_is_a_special_token_that_conversations_do_not_use(trained):
    assert read_json(trained / "config.json")["dflash_config"]["mask_token_id"] == MASK


def test_a_longer_run_gets_a_deeper_draft_that_still_fits_in_25_megabytes():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    smollm = {"model_type": "llama", "num_attention_heads": 9, "vocab_size": 49152, **sizes}
    target = DecoderConfig.parse(smollm, "target")
    short, long = (
        DFlashConfig.parse(new_draft_config(target, 16, torch.device("cpu"), minutes), "draft")
        for minutes in (30, 300)
    )
    assert short.num_hidden_layers < long.num_hidden_layers
    with torch.device("meta"):
        assert 2 * sum(weight.numel() for weight in DFlash(long).parameters()) < 24.9e6
