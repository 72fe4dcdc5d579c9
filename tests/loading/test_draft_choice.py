import logging
import shutil

import pytest
from huggingface_hub import constants

from paceline import PacelineError, machine
from paceline.checkpoint import hub
from paceline.errors import CheckpointError, DraftError, OptionError
from paceline.loading import draft_choice
from paceline.loading.known_pairs import known_draft
from paceline.loading.memory import WORKING_BYTES
from support.engines import load
from support.gguf_files import gguf_copy
from support.replies import greedy, seeded
from support.subjects import overheard
from support.tiny import edit_json, make_draft, make_target, read_json

TARGET, DRAFT = "Qwen/Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16"
REPEATS = list(range(256))


@pytest.fixture(autouse=True)
def in_hub(tmp_path, monkeypatch, caplog):
    """Puts a folder in an empty hub cache. Downloads fail, without any request."""

    def no_download(name, revision):
        raise CheckpointError(f"{name} could not be downloaded.")

    def put(name, folder, revision="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        return shutil.copytree(folder, repository / "snapshots" / revision)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "download_small_files", no_download)
    caplog.set_level(logging.INFO, "paceline")
    return put


@pytest.fixture
def known(in_hub, tiny_target):
    in_hub(TARGET, tiny_target)
    return TARGET


def test_auto_takes_the_known_draft_with_lookup_and_says_so(known, in_hub, tiny_draft, caplog):
    in_hub(DRAFT, tiny_draft)
    llm = load(known, "auto")
    assert caplog.messages == [f"Draft: {DRAFT} + lookup."]
    assert llm.description.draft == f"{DRAFT} (DFlash2) + lookup"
    assert llm.generate([1], greedy())[0].stats.drafted > 0


def test_auto_without_a_known_draft_is_lookup_and_says_so(tiny_target, caplog):
    llm = load(tiny_target, "auto")
    assert caplog.messages == [f"Draft: lookup. No draft model is known for {tiny_target}."]
    assert llm.generate(REPEATS, greedy(logit_bias={7: 100}))[0].stats.accepted > 0


def test_auto_announces_a_download_and_warns_if_it_fails(known, caplog):
    assert load(known, "auto").description.draft == "lookup"
    notice, warning = caplog.records
    assert f"Downloading {DRAFT}" in notice.message
    assert warning.levelname == "WARNING"
    assert "could not be downloaded" in warning.message


@pytest.mark.parametrize("fault", ["vocab_size", "config.json", "memory"])
def test_auto_warns_why_the_known_draft_is_unusable(
    known, in_hub, tiny_draft, caplog, monkeypatch, fault
):
    folder = in_hub(DRAFT, tiny_draft)
    if fault == "vocab_size":
        edit_json(folder / "config.json", vocab_size=300)
    elif fault == "config.json":
        (folder / "config.json").write_text("{")
    else:
        monkeypatch.setattr(machine, "available_memory", lambda: WORKING_BYTES + 1_100_000)
    assert load(known, "auto").description.draft == "lookup"
    assert caplog.records[-1].levelname == "WARNING"
    assert fault in caplog.messages[-1]


def test_auto_leaves_room_for_the_models_own_cache(known, in_hub, tiny_draft, monkeypatch):
    in_hub(DRAFT, tiny_draft)
    monkeypatch.setattr(machine, "available_memory", lambda: WORKING_BYTES + 1_500_000)
    assert DRAFT in load(known, "auto", max_model_len=64).description.draft
    assert load(known, "auto", max_model_len=None).description.draft == "lookup"


def test_auto_fetches_no_draft_that_has_no_room(known, monkeypatch, caplog):
    monkeypatch.setattr(machine, "available_memory", lambda: WORKING_BYTES + 500_000)
    assert (
        load(known, "auto", quantization="q8_0", max_model_len=None).description.draft == "lookup"
    )
    assert "beside the model. Free some memory" in caplog.messages[0]


@pytest.mark.parametrize("config", [{"method": "dflash"}, {"num_speculative_tokens": 3}])
def test_auto_does_not_fall_back_from_a_draft_that_settings_ask_for(known, config):
    with pytest.raises(CheckpointError, match=DRAFT):
        load(known, "auto", config)


def test_a_model_is_known_by_its_hub_id_or_its_folders_name(tmp_path):
    assert known_draft(tmp_path / "qwen3-4b") == DRAFT
    assert known_draft(tmp_path / "Qwen3-4B-Base") is None
    assert known_draft(tmp_path / "models--someone--Qwen3-4B/snapshots/main") is None


@pytest.mark.parametrize(
    ("path", "draft"),
    [
        ("models--Qwen--Qwen3.8-27B/snapshots/0", "z-lab/Qwen3.8-27B-DFlash2"),
        ("models--Qwen--Qwen3.8-27B-FP8/snapshots/0", "z-lab/Qwen3.8-27B-DFlash2"),
        ("models--nvidia--Qwen3.8-27B-NVFP4/snapshots/0", "z-lab/Qwen3.8-27B-DFlash2"),
        ("Qwen3.8-27B-NVFP4-BF16-LMHead", "z-lab/Qwen3.8-27B-DFlash2"),
        ("models--meta-models--Muse-Glimmer-30B/snapshots/0", "z-lab/Muse-Glimmer-30B-DFlash2"),
        ("Qwen_Qwen3-4B-Q4_0.gguf", DRAFT),
        ("qwen3-4b.f16.gguf", DRAFT),
        ("models--someone--Qwen3-4B-GGUF/snapshots/0/model.gguf", DRAFT),
        ("models--someone--Qwen3.8-27B-Tuned-NVFP4/snapshots/0", None),
        ("Qwen3-4B/other.gguf", None),
    ],
)
def test_an_export_takes_the_draft_of_its_original(tmp_path, path, draft):
    assert known_draft(tmp_path / path) == draft


def test_a_gguf_file_is_known_through_a_link_or_by_the_source_that_it_names(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "Qwen3-4B-Q8_0.gguf").symlink_to("blob")
    assert known_draft(tmp_path / "Qwen3-4B-Q8_0.gguf") == DRAFT
    assert known_draft(tmp_path / "blob") is None
    assert known_draft(tmp_path / "blob", ["Unknown", "QWEN3-4B"]) == DRAFT


def test_auto_takes_the_draft_of_a_gguf_files_source(tmp_path, in_hub, tiny_target, tiny_draft):
    in_hub(DRAFT, tiny_draft)
    metadata = {"general.source.repo_url": f"https://huggingface.co/{TARGET}"}
    file = gguf_copy(tmp_path / "model.gguf", tiny_target, "Q8_0", metadata=metadata)
    assert load(file, "auto").description.draft == f"{DRAFT} (DFlash2) + lookup"


def test_the_draft_in_the_package_goes_by_a_short_name(
    tmp_path, in_hub, tiny_target, tiny_draft, smollm, caplog, monkeypatch
):
    in_hub(smollm, tiny_target)
    monkeypatch.setattr(draft_choice, "built_in_folder", lambda: tiny_draft)
    assert load(smollm, "auto").description.draft == "built-in (DFlash2) + lookup"
    assert caplog.messages == ["Draft: built-in + lookup."]
    assert load(tiny_target, "built-in").generate([1], greedy())[0].stats.drafted > 0
    monkeypatch.setattr(draft_choice, "built_in_folder", lambda: tmp_path / "absent")
    assert load(smollm, "auto").description.draft == "lookup"
    assert "built-in is unusable" in caplog.messages[-1]


def test_a_draft_that_does_not_fit_is_refused_before_its_weights_are_fetched(
    tmp_path, tiny_target, monkeypatch
):
    wide = make_draft(tmp_path / "wide", tiny_target, hidden_size=96)
    monkeypatch.setattr(hub, "download_small_files", lambda name, revision: wide)
    monkeypatch.setattr(hub, "download_weights", lambda *_: pytest.fail("fetched"))
    with pytest.raises(DraftError, match="hidden_size"):
        load(tiny_target, "someone/wide")


@pytest.mark.parametrize(
    ("architecture", "kind"), [("qwen3_5_text", "recurrent"), ("muse_glimmer", "sliding")]
)
def test_a_small_model_must_keep_every_key(tmp_path, tiny_target, architecture, kind):
    with pytest.raises(DraftError, match=f"has {kind} layers"):
        load(tiny_target, make_target(tmp_path, architecture))


def test_a_named_draft_that_cannot_be_used_is_an_error(tmp_path, tiny_target, target_copy):
    tokenizer = read_json(target_copy / "tokenizer.json")["model"]
    tokenizer["vocab"] |= {"a": 98, "b": 97}
    edit_json(target_copy / "tokenizer.json", model=tokenizer)
    wide = make_draft(tmp_path / "wide", tiny_target, hidden_size=96)
    untold = make_target(tmp_path / "untold", vocab_size=320)
    (untold / "tokenizer.json").unlink()
    for draft, complaint in [
        (tmp_path / "absent", "is not a folder"),
        ("someone/absent", "could not be downloaded"),
        (target_copy, "another vocabulary"),
        (wide, "hidden_size"),
        (untold, "vocab_size of 320"),
    ]:
        with pytest.raises(PacelineError, match=complaint):
            load(tiny_target, draft)


@pytest.mark.parametrize(
    ("draft", "config", "described"),
    [
        ("none", None, "none"),
        ("auto", {"lookup": False}, "none"),
        ("auto", {"method": "ngram"}, "lookup"),
        ("auto", {"num_speculative_tokens": 2, "model": None}, "lookup"),
        ("auto", {"model": "dflash2", "method": "dflash"}, "{dflash2} (DFlash2) + lookup"),
        ("auto", {"model": "sibling", "method": "draft_model"}, "{sibling} (small model) + lookup"),
        ("dflash", {"lookup": False}, "{dflash} (DFlash)"),
        ("dflash", {"num_speculative_tokens": 2, "model": "dflash"}, "{dflash} (DFlash)"),
    ],
)
def test_settings_choose_the_drafters(tiny_target, drafts, draft, config, described):
    if config and config.get("model"):
        config = config | {"model": drafts[config["model"]]}
    llm = load(tiny_target, drafts.get(draft, draft), config)
    assert llm.description.draft == described.format_map(drafts)
    [reply] = llm.generate(REPEATS, greedy(logit_bias={7: 100}))
    assert (reply.stats.drafted > 0) == (described != "none")
    assert (reply.stats.accepted > 5) == ("lookup" in described)


def test_revision_chooses_the_drafts_snapshot(tiny_target, drafts, in_hub):
    in_hub(DRAFT, drafts["dflash2"])
    in_hub(DRAFT, drafts["dflash"], "old")
    assert "(DFlash)" in load(tiny_target, DRAFT, {"revision": "old"}).description.draft


@pytest.mark.parametrize(
    ("kind", "config", "width"),
    [
        ("dflash2", {"num_speculative_tokens": 2}, 2),
        ("dflash2", {"num_speculative_tokens": 9}, 9),
        ("dflash2", {"draft_sample_method": "probabilistic"}, 5),
        ("sibling", {"draft_sample_method": "probabilistic", "num_speculative_tokens": 7}, 7),
    ],
)
def test_a_fixed_chain_has_the_width_asked_for_or_the_drafts_block(
    tiny_target, drafts, kind, config, width
):
    stats = load(tiny_target, drafts[kind], config).generate([1], seeded(60))[0].stats
    assert len(stats.accepted_per_position) == width
    assert width * (stats.rounds - width) <= stats.drafted <= width * stats.rounds


def test_bf16_emulation_changes_nothing_on_a_cpu(drafted):
    on, off = drafted("dflash2", 4), drafted("dflash2", 4, bf16_emulation=False)
    assert overheard(on, [1], greedy())[1] == overheard(off, [1], greedy())[1]


@pytest.mark.parametrize(
    ("draft", "config", "error", "complaint"),
    [
        ("none", {"num_speculative_tokens": 3}, OptionError, "draft is 'none'"),
        ("none", {"method": "dflash"}, OptionError, "draft is 'none'"),
        ("none", {"model": "a/b"}, OptionError, "asks for 'a/b'"),
        ("a/b", {"method": "ngram"}, OptionError, "asks for 'lookup'"),
        ("lookup", {"lookup": False}, OptionError, "rules that out"),
        ("lookup", {"method": "dflash"}, OptionError, "rules that out"),
        ("auto", {"method": "dflash"}, DraftError, "No draft is known"),
        ("auto", {"num_speculative_tokens": 3, "lookup": False}, DraftError, "No draft is known"),
        ("sibling", {"method": "dflash"}, DraftError, "of the kind 'draft_model'"),
        ("dflash2", {"method": "draft_model"}, DraftError, "of the kind 'dflash'"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(
    tiny_target, drafts, draft, config, error, complaint
):
    with pytest.raises(error, match=complaint):
        load(tiny_target, drafts.get(draft, draft), config)
