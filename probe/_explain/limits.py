"""Every limit by which a replay or a plan is judged, with its reason."""

# Errors

HARMFUL, NOTICEABLE = 0.25, 0.05
"""Relative errors against a wider format. Sound 16-bit steps stay under the second."""
ABOVE_NOISE = 3.0
"""An error must be this many times what rounding alone gives before an op is blamed for it."""
NOISE_GROWTH = 10
"""Underflow leaves a gradient off by its own size at most. Only a true zero is off by this much."""
FLOAT32_NOISE = 1e-4
"""A value this much smaller than its neighbours is float32's own rounding of zero."""
MOSTLY_LOST = 0.6
"""Sixteen-bit weights always round their updates a little; this much stops them learning."""
FLUSHED_SHARE = 0.01
"""Any op flushes the few values that lie nearest zero."""
EPSILONS = 8
"""An op that is off by this many of its format's steps has done more than round its result."""
MAGNIFIED = 8.0
"""An op whose result is this many times further off than its inputs has cancelled digits."""
CONVERGED_LOSS = 1e-3
"""Under this, what is left of a loss may be float32's rounding."""

# Sizes

LARGE = 100.0
"""Normalised data, weights and activations stay well under this."""
OUTLIER = 100.0
"""A sample this many times the typical one is not from the tail of the same data."""
RUNAWAY, RUNAWAY_ROUNDS = 100.0, 4
"""A value that gains this much, over at least so many rounds, is not just being scaled."""
DIVERGED = 1e12
"""No sound weight or activation comes near this."""
OVERSHOOT, OVERSHOOT_STEPS = 1.5, 3
"""Updates that each multiply the loss of their own batch by this have gone far past the minimum."""
STARVED, CLOSED = 1e-6, 1e-3
"""A gradient this far under the others is lost, at the ops that let through this little of it."""
NEARLY_ALL = 0.9
"""As a share of an op's values."""
USUAL_SCALE, GOOD_GRADIENT = 2.0**15, 2.0**8
"""Where loss scalers start, and a scaled gradient that leaves float16 room both ways."""
SMALLEST_HAND_SCALE = 100.0
"""A smaller factor on the loss is taken for a weight."""
WORTHWHILE_SPEEDUP = 1.1
"""Less is within what the machine's load changes."""

# Effort

LARGE_STEP = 3000
"""In ops. A replay of more takes seconds, so searches are cut short."""
REDRAWS = 64
"""These mostly meet a harm that comes in one step of thirty."""
MOST_ROUNDS = 100_000
"""A loop that waits for convergence may never end in another precision."""

# Plans

PLAN_LOSS_ERROR = 0.01
"""A planned model's loss is this near to float32's."""
PLAN_LAYER_ERROR = 0.1
"""For one layer's gradient. A few ReLUs that rounding flips move a small layer's by less."""
PLAN_HEADROOM = 4
"""Other batches may give values this many times larger: inputs twice as large, once squared."""
