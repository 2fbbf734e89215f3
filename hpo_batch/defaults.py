"""Default settings that the prober, the estimate and the command share."""

# The share of a budget that is left unused.
MARGIN = 0.05
# Seconds for one trace or attempt in a worker.
TIMEOUT_S = 600
