"""An engine whose time is what the test says its work costs."""

from paceline.engine.planner.planner import Planner
from support.scripted import driven_by


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Metered:
    """Stands in for an object, and moves the clock at each call of one of its methods."""

    def __init__(self, inner, method, clock, seconds):
        def metered(argument):
            clock.now += seconds(argument)
            return getattr(inner, method)(argument)

        self.inner = inner
        setattr(self, method, metered)

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Simulation:
    """`llm` under a planner. A step of one row takes 1; the costs may be changed on the way."""

    def __init__(self, llm, draft, lookup=None, row_cost=0.02, draft_cost=0.03, free_rows=1):
        self.row_cost, self.draft_cost, self.free_rows = row_cost, draft_cost, free_rows
        self.key_cost = 0.0  # for each row and each key that it sees
        self.clock = FakeClock()
        self.steps = []  # for each step, the rows of each of its sequences
        target = Metered(llm.engine.target, "run", self.clock, self._step_seconds)
        draft = draft and Metered(draft, "guess", self.clock, lambda nodes: self.draft_cost)
        tree_rows = target.caches[0].room.rows or None
        planner = Planner(draft, lookup, target.limits.rows, True, self.clock, tree_rows=tree_rows)
        self.llm = driven_by(llm, planner, clock=self.clock, target=target)

    def _step_seconds(self, batch):
        self.steps.append([len(span.tokens) for span in batch.spans])
        keys = sum(span.stored * len(span.tokens) for span in batch.spans)
        return 1 + self.row_cost * max(0, batch.rows - self.free_rows) + self.key_cost * keys


class SteadyPlanner(Planner):
    """The real planner, on a machine where steps are slow, rows cheap and drafts nearly free."""

    def __init__(self, *arguments, **options):
        self.now = 0.0
        super().__init__(*arguments, **options | {"clock": self.tick})

    def tick(self):
        self.now += 1e-4
        return self.now

    def learn(self, step_seconds):
        seconds = 1 + 0.02 * (self.round.rows if self.round else 1)
        self.now += seconds
        super().learn(seconds)
