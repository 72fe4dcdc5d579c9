"""Says which settings would make a model fit, by working out its needs under each of them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, get_args

from paceline.checkpoint.formats import Quantization
from paceline.errors import MemoryLimitError, OptionError
from paceline.loading.draft_choice import DraftChoice
from paceline.loading.memory import SHORTEST_CONTEXT, Needs, size_text
from paceline.loading.parts import Parts


class _Variation(NamedTuple):
    changes: list[str]  # of options, as a user would write them
    needs: Needs

    @property
    def least(self) -> int:
        return self.needs.least_weights_and_work + self.needs.caches.least_size(SHORTEST_CONTEXT)


def does_not_fit(parts: Parts, available: int) -> MemoryLimitError:
    variations = list(_variations(parts))
    if remedies := _remedies(variations, available):
        advice = f"It would fit with {', or with '.join(remedies)}."
    else:
        smallest = min(variations, key=lambda variation: variation.least)
        changes = ", ".join([*smallest.changes, f"max_model_len={SHORTEST_CONTEXT}"])
        advice = (
            f"With {changes} it would take {size_text(smallest.least)}. "
            "Free some memory, or choose a smaller model."
        )
    needs = variations[0].needs
    listing = needs.listing(embedding_on_device=False, cache=needs.least_cache)
    return MemoryLimitError(
        f"{parts.options.model} does not fit: it needs {listing}, but "
        f"{size_text(available)} is available on {parts.backend.device}. {advice}"
    )


def _variations(parts: Parts) -> Iterator[_Variation]:
    """In each weight format, with the draft and without. The first changes nothing."""
    formats: list[tuple[list[str], Parts]] = [([], parts)]
    for name in () if parts.weights.loaded else get_args(Quantization):
        with suppress(OptionError):  # not every model can take it
            formats.append(([f"quantization={name!r}"], parts.quantized(name)))
    for changes, other in formats:
        yield _Variation(changes, Needs(other))
        if other.choice.draft:
            undrafted = replace(other, choice=DraftChoice(None, lookup=True))
            yield _Variation([*changes, "draft='lookup'"], Needs(undrafted))


def _remedies(variations: list[_Variation], available: int) -> list[str]:
    """The sets of changes that fit, less those of which a part would do."""
    fitting: dict[frozenset[str], list[str]] = {}
    for changes, needs in variations:
        spare = available - needs.least_weights_and_work
        if spare >= needs.least_cache:
            fitting[frozenset(changes)] = changes
        elif smaller := _smaller_cache(needs, spare):
            fitting[frozenset([*changes, "a smaller cache"])] = [*changes, *smaller]
    fewest = [changes for changes in fitting if not any(other < changes for other in fitting)]
    return [" and ".join(fitting[changes]) for changes in sorted(fewest, key=len)]


def _smaller_cache(needs: Needs, spare: int) -> list[str]:
    """The changes that bring the cache within `spare`, if any do."""
    context, changes = needs.caches.longest_context(spare), []
    if needs.options.kv_cache_memory_bytes:
        changes.append(f"kv_cache_memory_bytes={spare} or less")
    if context < needs.shortest:
        changes.append(f"max_model_len={context} or less")
    return changes if context > 1 else []
