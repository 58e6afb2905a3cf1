"""Reading logs of requests as traces of block ids."""
