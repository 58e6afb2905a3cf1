"""Reads logs of requests as traces of block ids.

May import `core` and `sizing.user_files`, and transformers once a log needs a tokenizer.
"""
