import os

# These need the stand-in from the start of their process: test_frameworks.py gives it to them.
collect_ignore = [] if "STAND_IN_GPUS" in os.environ else ["on_gpu", "with_jax"]
