"""What a round costs a recurrent model: the pass, the replay, and the memory for rollback.

python benchmarks/random_checkpoint.py qwen FOLDER
python benchmarks/hybrid.py FOLDER [FORMAT [CONTEXT]]    # q8_0, q4_0 or none
"""

import statistics
import sys
import time
from collections import defaultdict

from paceline import machine
from paceline.backends.base import Limits, Ops
from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span
from paceline.backends.selection import create_backend
from paceline.checkpoint.source import Checkpoint
from paceline.models.cache import Cache, Room
from paceline.models.decoder_weights import decoder_weights

ROWS = (1, 2, 4, 8)
PROMPT, REPEATS = 128, 21


def main(name: str, weight_format: str = "q8_0", context_text: str = str(PROMPT)) -> None:
    backend, context = create_backend("cpu", "cpu"), int(context_text)
    weights = decoder_weights(Checkpoint.open(name))
    weights.set_format(None if weight_format == "none" else weight_format)
    model = weights.load(backend)
    limits = Limits(PROMPT, 1, context + PAGE_SIZE)
    place = Place(range(context // PAGE_SIZE + 2))
    cache = Cache(backend, model.config, Room(len(place.pages), len(place.pages), 1, max(ROWS)))
    for tensor in (*cache.paged.values(), cache.states):
        if tensor is not None:
            tensor.zero_()

    def graph(ops: Ops) -> tuple:
        return ops.top_k(model.lm_head(ops, model(ops, cache.layers)[0]), 1)

    step = backend.compile(graph, limits._replace(tokens=len(place.pages) * PAGE_SIZE))
    replay = backend.compile(lambda ops: model.replay(ops, cache.layers), limits)
    work = {f"{n} rows": (step, Span.tree(place, context, range(n), range(-1, n))) for n in ROWS}
    work["replay of 3"] = replay, Span.chunk(Place([0]), 0, [1, 2, 3], output=False)
    prompt = Span.chunk(place, context - PROMPT, range(PROMPT), output=True)

    seconds = defaultdict(list)
    rounds = [work] * REPEATS + [{"prompt": (step, prompt)}] * 3
    for label, (program, span) in (item for items in rounds for item in items.items()):
        started = time.perf_counter()  # interleaved, since the machine's speed drifts
        program(Batch([span]))
        seconds[label].append(time.perf_counter() - started)
    median = {label: statistics.median(times) for label, times in seconds.items()}
    one = median["1 rows"]
    print(f"{name}, {weight_format}, context {context}, {machine.cpu_name()}")
    print(*(f"{label} {median[label] * 1e3:.1f} ms;" for label in work))
    print(f"4 over 1: {median['4 rows'] / one:.2f}; {1 / one:.1f} passes/s;", end=" ")
    print(f"{weights.device_bytes(backend) / one / 1e9:.1f} GB/s;", end=" ")
    print(f"prompt {PROMPT / median['prompt']:.1f} tokens/s")
    if model.config.is_recurrent:
        rooms = Room(0, 0, states=1), Room(0, 0, rows=8)
        state, record = (Cache.size(backend, model.config, room) for room in rooms)
        print(f"rollback of 7 draft tokens: {record / state:.1%} of a state")


if __name__ == "__main__":
    main(*sys.argv[1:])
