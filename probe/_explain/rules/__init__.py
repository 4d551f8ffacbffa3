"""Each rule reads an `Examination` of a step, and gives findings. See precedence.py."""
