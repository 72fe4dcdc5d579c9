"""Under torchrun: loads a model twice, from the command line and then from Python."""

import json
import sys

from paceline import LLM, SamplingParams
from paceline.cli.main import app

model = sys.argv[1]
options = ["--raw", "--json", "--max-tokens=8", "--device=cpu", "--tensor-parallel-size=2"]
app(["generate", model, "Hello", *options], standalone_mode=False)
llm = LLM(model, draft="none", device="cpu", tensor_parallel_size=2)
[reply] = llm.generate("Hello", SamplingParams(max_tokens=8))
print(json.dumps({"token_ids": reply.token_ids}))
