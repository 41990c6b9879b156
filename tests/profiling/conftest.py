import sys

import pytest

import datapipe as dp

TIMED_PACKAGES = "datapipe.profiling", "datapipe.pipeline", "datapipe.devices"


class FakeClock:
    """A fake clock that advances only on request."""

    now = 1000.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def create_loader(self, waits, batch=0):
        for wait in waits:
            self.advance(wait)
            yield batch

    def create_slow_transform(self, seconds):
        return dp.Apply(lambda batch: self.advance(seconds) or batch)


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for name, module in list(sys.modules.items()):
        if name.startswith(TIMED_PACKAGES) and "perf_counter" in vars(module):
            monkeypatch.setattr(module, "perf_counter", clock)
    monkeypatch.setenv("DATAPIPE_NUM_THREADS", "1")  # Apply then runs on the calling thread.
    return clock
