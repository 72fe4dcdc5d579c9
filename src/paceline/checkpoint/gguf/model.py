"""What a GGUF model holds, as the files and tensors of a Hugging Face checkpoint."""

import json
from pathlib import Path

from paceline.checkpoint import layout
from paceline.checkpoint.gguf import filenames
from paceline.checkpoint.gguf.architectures import original_tensors, read_config
from paceline.checkpoint.gguf.header import Metadata, read_header
from paceline.checkpoint.gguf.vocabulary import Vocabulary
from paceline.errors import CheckpointError


class GgufModel:
    """One file, or all the parts of a split one."""

    def __init__(self, name: str, path: Path) -> None:
        self.files = [path.with_name(part) for part in filenames.parts(path.name)]
        values, entries = read_header(self.files[0])
        metadata = Metadata(name, values)
        if (parts := metadata.get("split.count", int) or 1) != len(self.files):
            raise CheckpointError(
                f"{name} is split into {parts} files. Keep them in one folder, under their "
                f"names that end in -00001-of-{parts:05}.gguf and so on."
            )
        for file in self.files[1:]:
            more = read_header(file)[1]
            if more.keys() & entries.keys():
                raise metadata.damaged(f"{file.name} repeats tensors of an earlier part")
            entries |= more
        self.config = read_config(metadata, entries)
        self.tensors = original_tensors(metadata, entries, self.config)
        self.origins = _origins(metadata, path)
        vocabulary = Vocabulary(metadata)
        if len(vocabulary.tokens) > self.config["vocab_size"]:
            raise metadata.damaged("it has more tokens than its embedding has rows")
        self._contents = {
            layout.CONFIG: lambda: self.config,
            layout.GENERATION_CONFIG: vocabulary.generation_config,
            layout.TOKENIZER: vocabulary.tokenizer,
            layout.TOKENIZER_CONFIG: vocabulary.tokenizer_config,
        }

    def read_text(self, filename: str) -> str | None:
        content = self._contents.get(filename)
        return json.dumps(content(), ensure_ascii=False) if content else None


def _origins(metadata: Metadata, path: Path) -> tuple[str, ...]:
    """Converters fill these keys unevenly, so any of them may be the one that is right."""

    def text(key: str) -> str:
        value = metadata.values.get(f"general.{key}")
        return value if isinstance(value, str) else ""

    names = [
        text("source.repo_url").rpartition("/")[2],
        text("name").rpartition("/")[2],
        "-".join(filter(None, map(text, ("basename", "size_label", "finetune")))),
        filenames.model_name(path.name),
    ]
    return tuple(dict.fromkeys(name.replace(" ", "-") for name in names if name))
