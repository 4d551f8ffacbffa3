"""The little of each framework that the shared guarantees need. Each is imported on use."""


class TensorFlow:
    modes = ("eager", "graph", "jit")

    def __init__(self):
        import tensorflow as tf

        self.tf, self.array, self.cast = tf, tf.constant, tf.cast
        self.tanh, self.mean = tf.tanh, tf.reduce_mean

    def compiled(self, step, mode):
        return step if mode == "eager" else self.tf.function(step, jit_compile=mode == "jit")

    def value_and_grad(self, function, weights):
        with self.tf.GradientTape() as tape:
            tape.watch(weights)
            value = function(weights)
        return value, tape.gradient(value, weights)

    def loop(self, count, body):
        self.tf.while_loop(lambda i: i < count, lambda i: (body(i), i + 1)[1:], [0])

    def hlo(self, step, *arguments):
        return self.compiled(step, "jit").experimental_get_compiler_ir(*arguments)("optimized_hlo")


class Jax:
    modes = ("eager", "jit")

    def __init__(self):
        import jax
        import jax.numpy as jnp

        self.jax, self.array, self.cast = jax, jnp.asarray, jnp.astype
        self.tanh, self.mean = jnp.tanh, jnp.mean

    def compiled(self, step, mode):
        return step if mode == "eager" else self.jax.jit(step)

    def value_and_grad(self, function, weights):
        return self.jax.value_and_grad(function)(weights)

    def loop(self, count, body):
        self.jax.lax.fori_loop(0, count, lambda i, _: body(i), None)

    def hlo(self, step, *arguments):
        return self.jax.jit(step).lower(*arguments).compile().as_text()


class Torch:
    modes = ("eager", "jit")

    def __init__(self):
        import torch

        self.torch, self.tanh, self.mean = torch, torch.tanh, torch.mean
        torch.compiler.reset()

    def array(self, x):
        if x.dtype.name == "bfloat16":
            return self.torch.tensor(x.view("int16")).view(self.torch.bfloat16)
        return self.torch.tensor(x)

    def cast(self, x, dtype):
        return self.torch.as_tensor(x).to(getattr(self.torch, dtype))

    def compiled(self, step, mode):
        """As far as Inductor, whose C++ compiler would take most of a minute."""
        return step if mode == "eager" else self.torch.compile(step, backend="aot_eager")

    def value_and_grad(self, function, weights):
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        (value := function(leaves)).backward()
        return value.detach(), {name: leaf.grad for name, leaf in leaves.items()}

    def loop(self, count, body):
        """PyTorch's loops are Python's."""
        self.torch.compiler.disable(lambda: list(map(body, range(count))))()


FRAMEWORKS = {"tensorflow": TensorFlow, "jax": Jax, "torch": Torch}
