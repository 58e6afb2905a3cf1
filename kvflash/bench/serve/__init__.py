"""Tokens served under vLLM's own scheduler: with kvflash, with vLLM's `fs` tier, and with none.

Only `engine` and `clients` import vLLM.
"""
