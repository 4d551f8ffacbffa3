"""The ways of attaching to a training loop: Probe, Callback and `probe run`."""
