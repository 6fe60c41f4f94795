"""Runs as each Python process of a watched program starts, whichever Python that is.

Most of them never make a call, so stepper is loaded only once a framework has been.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _FrameworkFinder:
    """An import hook that has stepper watch this process once a framework is imported."""

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, "settings.json"), encoding="utf-8") as file:
            self._settings = json.load(file)
        self._folder = folder
        self._finding = False
        self._imports_under_way = 0

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if self._finding or name not in self._settings["packages"]:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            self._imports_under_way += 1
            try:
                execute(module)
            finally:
                self._imports_under_way -= 1
            if not self._imports_under_way and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._watch(name)

        spec.loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec

    def _watch(self, package: str) -> None:
        sys.path.append(self._settings["stepper_path"])
        try:
            from stepper.programs.children import watch_this_process

            watch_this_process(self._folder)
        except Exception as error:
            # Another environment may lack what stepper needs. The process itself must go on.
            reason = f"{sys.executable} imported {package}, but cannot load stepper: {error}"
            with open(os.path.join(self._folder, "unseen"), "a", encoding="utf-8") as file:
                file.write(json.dumps(reason) + "\n")
        finally:
            sys.path.remove(self._settings["stepper_path"])


def _start() -> None:
    # The folder is gone if this process has outlived the program.
    with contextlib.suppress(KeyError, OSError):
        folder = os.environ["STEPPER_STATE"]
        sys.meta_path.insert(0, _FrameworkFinder(folder))
        with open(os.path.join(folder, "spawned"), "a", encoding="utf-8") as file:
            file.write(f"{os.getpid()}\n")
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    # This module hides the installation's own, if there is one.
    if importlib.machinery.PathFinder.find_spec(__name__) is not None:
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
