"""Under torchrun: trains with a folder for each rank, as on two machines, and notes each step."""

import json
import os
import sys
from pathlib import Path

from paceline.training.learner import Learner
from paceline.training.options import TrainingOptions
from paceline.training.recipe import Recipe
from paceline.training.trainer import train


def main(target, folder):
    rank, notes, real_step = os.environ["RANK"], {"losses": []}, Learner.step

    def noted_step(self, *arguments):
        notes["losses"].append(real_step(self, *arguments))
        notes["weights"] = [weight.sum().item() for weight in self.draft.parameters()]
        return notes["losses"][-1]

    Learner.step = noted_step
    options = TrainingOptions(model=target, out=folder / f"run{rank}", steps=30, device="cpu")
    sizes = {"context_tokens": 96, "anchors": 64, "held_out_answers": 8, "measurements": 1}
    train(options, recipe=Recipe(**sizes, matrix_rate=0.02, vector_rate=0.02, warm_up_steps=2))
    (folder / f"rank{rank}.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
