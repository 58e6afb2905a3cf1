"""Reads logs of requests as traces of block ids.

May import `core` and the text helpers of `sizing`, and transformers once a log needs a tokenizer.
"""
