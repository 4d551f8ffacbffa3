"""Every limit by which a history is judged, with its reason."""

# How many steps are evidence

FEWEST_STEPS = 3
"""One or two batches may be wholly masked, or meet a head that starts at zero."""
OPENING_STEPS = 4
"""Few enough that training has not yet changed the loss, and enough for a median."""
SETTLING_STEPS = 4
"""probe's own loss scaler has found its scale by then."""
LASTING_STEPS = 16
"""What holds for this long is no accident of the batches."""
RECENT_STEPS = 64
"""How far back "now" goes."""
NEARLY_ALWAYS = 0.9
"""As a share of steps. It leaves room for odd batches."""

# Inf and NaN

STUCK_STEPS = 8
"""A working scaler comes down at every overflow, or every other one."""
BAD_LOSS_STEPS = 5
"""This many non-finite losses in a row are the model's doing, not a batch's."""
SCALE_FALL = 2**8
"""A settled scale wanders by a few bits, not eight."""
LOWEST_SOUND_SCALE = 2.0**-10
"""A loss summed over a large output can need a scale under 1, but hardly under this."""
MANY_SKIPS = 8
"""Fewer may be a scaler finding its level, or chance."""
WASTEFUL_SKIPS, HARMFUL_SKIPS = 0.05, 0.75
"""As shares of steps. A settled scaler skips one in 2,000."""

# Growth

CLIMB_STEPS, CLIMB_PARTS = 8, 4
"""A climb must rise in each of four parts, of at least two steps, so that no spike makes one."""
CLIMB_BITS = 2
"""Less is within the spread between batches."""
NEAR_BITS, WATCHED_BITS = 4, 8
"""Under the format's largest value: any climb here counts, and a steep one from here."""
RUNAWAY = 100.0
"""A loss that has risen this many times, step upon step, does not come back."""

# The optimizer

LEAP, LEAP_ONSET, LEAP_STEPS = 3.0, 1.5, 8
"""A loss that passes its recent highest by the second, and within these steps by the first."""
WILD_LEAP = 30.0
"""A model comes back from this with little of what it began with."""
WRECKING_UPDATE, HARMLESS_UPDATE = 0.5, 0.01
"""A first update, over the size of the weights. The first rewrites them; the second cannot."""
LEARNT = 1 / 4
"""A model whose loss is this share of the opening one has got over its start."""
HOPELESS_STEPS = 48
"""A loss that leapt at the start, and is no better after this long, is being harmed."""
SWAMPED = 1 / 3
"""Gradients this share of epsilon move the weights by a quarter of the learning rate, at most."""
DELIBERATE_EPSILON = 1e-5
"""No library's default is this large, so it was chosen to damp the updates."""
SHORT_MEMORY = 0.95
"""The beta_2 of most large models. It catches up with the gradients in 20 steps."""
STALE = 8.0
"""Gradients that stay this far over what Adam remembers make updates several times too large."""

# Out of line

SPIKE = 10.0
"""Times the largest norm of the steps before. Batches, and Adam's late bursts, move it by less."""
SPIKE_OVER_OPENING = 2.0
"""A model that has converged meets a hard batch with a norm like those that it began with."""
PACE_STEPS = 512
"""Enough to hold 16 updates, though each sums the gradients of 32 steps."""
FAST_PACE, SLOW_PACE = 30.0, 300.0
"""Times the usual update-to-weight ratio. Healthy layers lag by more than they lead."""
UNSTABLE_RATIO = 0.01
"""Ten times the customary ratio. A head that is fine-tuned faster than its body stays under it."""

# Small gradients

SMALL_LOSS = 1e-3
"""Under this a loss may be at its minimum, and its gradients underflow float16 unscaled."""
CONVERGED, IMPROVED = 1 / 20, 1 / 10
"""A loss that is this share of the opening one is done; one that has lost this share is falling."""
STARVED_GRADIENT, STARVED_TAP = 32, 8
"""A largest value under this many of the format's smallest steps leaves five bits, or three."""
FADE_IN_TIME, FADE_IN_DEPTH = 1e-4, 1e-6
"""Healthy gradients shrink over training, and toward the input, by much less."""
UNUSED_SCALE, UNUSED_GRADIENT = 1024, 1e-4
"""Only a large scale tells scaled gradients from unscaled, which are over this share of a loss."""
FOLLOWED_PEAK, UNFOLLOWED_RISE = 2**5, 2**16
"""probe's own scaler lifts scaled gradients past the first, long before it rises by the second."""
BIAS_NOISE = 1e-3
"""A bias's gradient this far under the largest is rounding, as before a normalisation."""

# Advice

TOLERATED_ERROR = 0.01
"""Of a tensor's norm, and of its count of values. It is far under the noise between batches."""
LOST_GRADIENT = 0.1
"""A tensor that has lost this much of its norm, or of its values, trains differently."""
HEADROOM_BITS, UNTAPPED_BITS = 3, 1
"""For gradients larger than any recorded; more if those of activations were not seen."""
FLUSHED_HEADROOM_BITS = 12
"""What has been flushed could have added up to far more than what is left."""
MASK_SIZE, MASK_GAP_BITS = 1e4, 7
"""BERT's is the smallest usual mask. Values that have grown leave no such gap below them."""
LARGEST_READING = 5e7
"""A round number under this may be a price, or the code for a missing value."""

# Formats of 8 bits and fewer

COARSE_ERROR = 0.05
"""Of a tensor's norm. E4M3 leaves 2.7% on ordinary values, and E2M1 about 10%."""
OUTSTANDING_ERROR = 1.5
"""Times the median layer's. In distilgpt2 and NVFP4, no matrix or output is over 1.1 times it."""
OUTSIZED_COST = 4
"""Times what rounding the median layer does to the loss. It names a fifth of distilgpt2's."""
CLIPPED_TIMES = 3
"""A scale that lags clips a little at each new largest value: by up to 1.7 in four healthy fits."""

# Comparing runs

NORM_ERROR = 2e-4
"""Each of two norms of the same values is within 1e-4 of the truth."""
ESTIMATED_NORM_ERROR, ESTIMATED_NORM_VALUES = 0.1, 256
"""Of a norm estimated from exponents. With fewer values, one that changes bin moves it further."""
