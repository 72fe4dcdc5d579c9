"""Random models of the same shapes under `transformers` and the `dflash` package, in BF16."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from dflash.model import DFlash2DraftModel, dflash_generate
from gpu_models import Pair


class Peers:
    """The target and the draft, as those packages load them."""

    def __init__(self, pair: Pair, device: torch.device) -> None:
        self.device = device
        target, draft = (transformers.AutoConfig.for_model(**config) for config in pair)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(target, dtype=torch.bfloat16)
            self.target = model.eval()
            self.draft = DFlash2DraftModel._from_config(draft, dtype=torch.bfloat16).eval()

    def prefill_seconds(self, prompt: Sequence[int]) -> float:
        """With a block of one, `dflash_generate` only calls the `transformers` model."""
        runs = [self._generate(prompt, 1, block_size=1) for _ in range(4)]
        return statistics.median(run.time_to_first_token for run in runs[1:])

    def tokens_per_second(self, prompt: Sequence[int], count: int, accepted: int) -> float:
        def agree(module: Any, inputs: tuple[torch.Tensor], output: Any) -> None:
            """Makes the target choose the first guesses of a block."""
            if output.logits.shape[1] > 1:
                guesses = inputs[0][:, 1 : 1 + accepted, None]
                output.logits.scatter_(2, guesses, torch.inf)

        with self.target.register_forward_hook(agree):
            runs = [self._generate(prompt, count) for _ in range(3)]
        assert statistics.median(runs[-1].acceptance_lengths) == accepted + 1
        return max(1 / run.time_per_output_token for run in runs)

    def _generate(self, prompt: Sequence[int], count: int, **options: Any) -> Any:
        tokens = torch.tensor([prompt], device=self.device)
        return dflash_generate(
            self.draft, self.target, tokens, count, None, return_stats=True, **options
        )
