"""The drivers with which `benchmarks/serve.py` runs LMCache and SGLang."""
