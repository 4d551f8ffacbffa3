"""Training a case under a Probe."""

import tensorflow as tf

import probe


def record(case, *, scales_loss=True, **options):
    with probe.Probe(case.model, case.optimizer, **options) as watcher:

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = case.loss_fn(y, case.model(x, training=True))
                target = case.optimizer.scale_loss(loss) if scales_loss else loss
            variables = case.model.trainable_variables
            gradients = tape.gradient(target, variables)
            watcher.record(gradients, loss=loss)
            case.optimizer.apply(gradients, variables)

        for x, y in case.batches:
            step(x, y)
        return watcher.history()
