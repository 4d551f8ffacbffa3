import tensorflow as tf

WRAPS = {"eager": lambda step: step, "graph": tf.function, "xla": tf.function(jit_compile=True)}
