"""One command that checks and times the CUDA path on a GPU: python -m bench.gpu."""
