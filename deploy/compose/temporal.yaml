# Temporal's dynamic configuration. Give any other server that Perdure uses the same.

# Two runs on one pool take turns.
matching.enableFairness: [{value: true}]
# A worker starts an episode's next step without a trip through the queue.
system.enableActivityEagerExecution: [{value: true}]
# By default each hand-off between steps waits 50 ms for the next poll.
history.transferProcessorMaxPollRPS: [{value: 1000}]
