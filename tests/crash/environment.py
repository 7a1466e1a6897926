"""An environment that tells the ledger all that it does."""

from pathlib import Path

from victim import tell

import perdure


class Tally(perdure.Environment):
    applied: list[str] = []

    def seed(self, task):
        self._tell("began", step="seed", kind="seed")
        self._tell("opened")

    @perdure.tool
    def apply(self, sample: str):
        self._tell("began", step=f"tool {len(self.applied) + 1}", kind="tool")
        self.applied.append(sample)
        return sample

    def verify(self, task, response):
        self._tell("began", step="verify", kind="verify")
        assert not Path("the verifier is broken").exists()
        reward = task["worth"] if len(self.applied) == task["calls"] else -1
        self._tell("verified", state=self.applied, reward=reward)
        return reward

    def close(self):
        # A seed that woke up late closes after itself, which is not the closing step again.
        if self.applied:
            self._tell("began", step="close_resources", kind="close_resources")
        self._tell("closed")

    def _tell(self, what, **fields):
        tell(what=what, task=int(self.episode_id.split(".")[1]), **fields)
