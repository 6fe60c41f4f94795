import atexit
import fcntl
import gc
import multiprocessing
import os
import random
import sys

import numpy as np
import pytest

from stepper.programs.diff.child import serve


class Fork:
    """Stands in for a new Python, which would take seconds to import torch."""

    def __init__(self, *descriptors):
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=descriptors
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode

    @staticmethod
    def _serve(connections, stdout, stderr):
        os.setsid()
        for name, descriptor, source in (("stdout", 1, stdout), ("stderr", 2, stderr)):
            os.dup2(source, descriptor)
            setattr(sys, name, open(descriptor, "w", buffering=1, closefd=False))  # noqa: SIM115
        # The other ends of the connections must close when the parent closes them.
        for number, copy in enumerate([fcntl.fcntl(c, fcntl.F_DUPFD, 5) for c in connections], 3):
            os.dup2(copy, number)
        os.closerange(5, 1024)
        atexit._clear()
        gc.freeze()
        multiprocessing.current_process()._config.pop("tempdir", None)
        random.seed()
        np.random.seed()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
            torch.seed()
        serve(3, 4)
        os._exit(0)


@pytest.fixture
def forked(monkeypatch):
    """Has `stepper diff` fork its programs."""
    monkeypatch.setattr("stepper.programs.diff.process.launch", Fork)
