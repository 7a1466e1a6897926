"""Playing an episode against a scripted model, in this process and with no Temporal server."""

from perdure.testing.driver import play, play_async
from perdure.testing.scripts import calls, says

__all__ = ["calls", "play", "play_async", "says"]
