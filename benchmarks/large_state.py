"""The CPU of a turn in an environment whose fields are large, with no Temporal and no server."""

import time

import perdure
from perdure.testing import calls, play, says

TURNS = 50


class Shop(perdure.Environment):
    orders: dict[str, dict[str, str | int]] = {}

    def seed(self, task: perdure.Task) -> str:
        order = {"item": "a blue kettle with a whistle", "status": "on its way", "cents": 2499}
        self.orders = {f"order-{n:08}": dict(order) for n in range(task["orders"])}
        return "Cancel the orders."

    @perdure.tool
    def cancel(self, number: int) -> str:
        """Cancel an order."""
        self.orders[f"order-{number:08}"]["status"] = "cancelled"
        return "done"

    def verify(self, task: perdure.Task, response: perdure.Response) -> float:
        return sum(order["status"] == "cancelled" for order in self.orders.values())


if __name__ == "__main__":
    for orders in (100, 100, 10_000):  # The first pays for the imports.
        script = [*(calls("cancel", number=n) for n in range(TURNS)), says("Done.")]
        began = time.process_time()
        outcome = play(Shop, {"orders": orders}, script)
        assert isinstance(outcome, perdure.Scored) and outcome.reward == TURNS, outcome
        each = 1000 * (time.process_time() - began) / TURNS
        print(f"{orders:,} orders of about 100 bytes: {each:.1f} CPU-ms a turn")
