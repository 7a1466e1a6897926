import threading

from perdure.environments.counter import Counter
from perdure.testing import calls, play, says
from tests.support.processes import until
from tests.support.tasks import task

LOCAL = threading.local()


class Marking(Counter):
    def increment_counter(self, count: int):
        self.count += count * (vars(LOCAL).setdefault("owner", self.episode_id) == self.episode_id)
        THREADS.add(threading.current_thread())


THREADS = set()


def test_no_episode_sees_the_thread_local_state_of_another_and_its_thread_ends():
    script = [calls("increment_counter", count=1), says("Done.")]

    rewards = [play(Marking, task(1), script).reward for _ in range(3)]

    assert rewards == [1, 1, 1] and len(THREADS) == 3
    until(lambda: not any(thread.is_alive() for thread in THREADS))
