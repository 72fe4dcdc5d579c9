"""The step loop, and what it needs: sequences, pages, a scheduler and a planner."""
