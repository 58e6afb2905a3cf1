"""A drive that is behind, with no dependence on how long a test takes."""

import math
import threading
from concurrent.futures import Future

from kvflash.adapters.backend import Jobs, result_of
from kvflash.core.cost import Cost


class Fixed(Cost):
    """A speed that no measurement changes."""

    def __init__(self, unit_s):
        super().__init__()
        self._totals, self.ended_at = (unit_s, 1), math.inf

    def add(self, *sample): ...


class Gate:
    """Holds back a store's `submit_` call until the end of `with`."""

    def __init__(self, monkeypatch, store, name):
        self.reached, self._open = threading.Event(), Future()
        submit, jobs = getattr(store, name), Jobs()

        async def held(*arguments):
            self.reached.set()
            await result_of(self._open)
            return await result_of(submit(*arguments))

        monkeypatch.setattr(store, name, lambda *arguments: jobs.start(held(*arguments)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._open.set_result(None)
