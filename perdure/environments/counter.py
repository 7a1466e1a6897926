"""A counter to add to. It takes the rows of NeMo Gym's example_session_state_mgmt as they are."""

import perdure


class Counter(perdure.Environment):
    count: int = 0

    def seed(self, task: perdure.Task) -> None:
        self.count = int(task["initial_count"])

    @perdure.tool
    def increment_counter(self, count: int) -> dict[str, bool]:
        """Add to the counter."""
        self.count += count
        return {"success": True}

    @perdure.tool
    def get_counter_value(self) -> dict[str, int]:
        """Read the counter."""
        return {"count": self.count}

    def verify(self, task: perdure.Task, response: perdure.Response) -> float:
        return float(self.count == int(task["expected_count"]))
