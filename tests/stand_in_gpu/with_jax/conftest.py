from tests.stand_in_gpu.fixtures import gpu, no_warning_from_probe  # noqa: F401
