import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

from paceline.checkpoint.source import Checkpoint
from paceline.text.tokenizer import Tokenizer
from support.tiny import edit_json, make_target

# As in Llama 2's template: control tokens with text on both sides, and no newline after them.
INSTRUCT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}[INST] {{ m.content }} {{ eos_token }}ok{% endfor %}"
)


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    """A model whose tokenizer marks spaces with ▁, falls back to bytes and adds a start token."""
    folder = make_target(tmp_path_factory.mktemp("sentencepiece"))
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé", "▁a", "▁ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        bos_token={"__type": "AddedToken", "content": "<s>", "special": True},
        eos_token="</s>",
        chat_template=INSTRUCT_TEMPLATE,
    )
    return folder


@pytest.fixture(scope="session", params=["tiny_target", "sentencepiece_folder", "smollm"])
def any_checkpoint(request):
    return Checkpoint.open(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def any_tokenizer(any_checkpoint):
    return Tokenizer(any_checkpoint)


@pytest.fixture(scope="session")
def byte_tokenizer(tiny_target):
    return Tokenizer(Checkpoint.open(tiny_target))
