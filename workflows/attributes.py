"""The search attributes by which the Temporal UI filters and sorts episodes."""

from temporalio.common import SearchAttributeKey

RUN = SearchAttributeKey.for_keyword("PerdureRun")
OUTCOME = SearchAttributeKey.for_keyword("PerdureOutcome")
TERMINATION = SearchAttributeKey.for_keyword("PerdureTermination")
REWARD = SearchAttributeKey.for_float("PerdureReward")
ALL = (RUN, OUTCOME, TERMINATION, REWARD)
