"""`--jobs` and `--scheduler`: spreads a folder of feeds over Dask's workers.

A worker on another machine shares no disk with this process, so files are sent to it as bytes.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import dask
import distributed
from dask.system import CPU_COUNT

from stepper.cli.data_sets import SkippedFeed, Work, try_on_feed
from stepper.cli.feeds import names_a_file
from stepper.cli.models import ModelFiles
from stepper.cli.options import Options
from stepper.engine.capabilities import SideFiles
from stepper.errors import StepperError
from stepper.version import __version__

# Enough that no worker waits while another is slow, and few enough to keep memory flat.
_FEEDS_PER_WORKER = 4
_SECONDS_TO_CONNECT = 10
_SECONDS_BETWEEN_POLLS = 0.005
_LOCAL_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    # Dask keeps a record of each task, for a dashboard that is not there.
    "distributed.admin.low-level-log-length": 0,
    "distributed.admin.log-length": 0,
    # A kernel may hold up a worker's heartbeat for long.
    "distributed.scheduler.worker-ttl": None,
}


class PackedFile(NamedTuple):
    """The bytes of a file or a folder, and of the files that it needs, such as its weights."""

    name: str
    #: Each file's bytes, by its path from the parent folder.
    contents: dict[str, bytes]

    @classmethod
    def of(cls, path: Path, beside: Iterable[str] = ()) -> PackedFile:
        """Read a file or a folder, and the files that are named `beside` it."""
        path = path.expanduser().absolute()
        own = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        names = [*(file.relative_to(path.parent).as_posix() for file in own), *beside]
        return cls(path.name, {name: (path.parent / name).read_bytes() for name in names})

    def unpack(self, folder: Path) -> Path:
        """Write it in a new folder inside this one, and return its path there."""
        home = Path(mkdtemp(dir=folder))
        for name, data in self.contents.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(data)
        return home / self.name


class PackedOptions:
    """A command's options, with the bytes of every file that they name but the folder of feeds."""

    def __init__(self, models: ModelFiles[Options]) -> None:
        self._options = options = models.options
        self._models = [
            PackedFile.of(
                path, sess.backend.weight_files() if isinstance(sess.backend, SideFiles) else ()
            )
            for path, sess in zip(models.paths, models.sessions, strict=True)
        ]
        self._feeds = [_split_off_file(feed) for feed in options.feed]
        self._libraries = [_file_or_text(library) for library in options.custom_ops or ()]

    def unpack(self, folder: Path) -> Options:
        """Write the files into a folder, and return options that name them there."""

        def text(part: str | PackedFile) -> str:
            return part if isinstance(part, str) else str(part.unpack(folder))

        return replace(
            self._options,
            files=[packed.unpack(folder) for packed in self._models],
            feed=[start + text(rest) for start, rest in self._feeds],
            custom_ops=[*map(text, self._libraries)],
        )


def _file_or_text(text: str) -> str | PackedFile:
    return PackedFile.of(Path(text.strip())) if names_a_file(text.strip()) else text


def _split_off_file(feed: str) -> tuple[str, str | PackedFile]:
    """`NAME=` and its file, if it has one. Either may hold an equals sign itself."""
    for at in (at + 1 for at, character in enumerate(feed) if character == "="):
        if isinstance(rest := _file_or_text(feed[at:]), PackedFile):
            return feed[:at], rest
    return "", feed


class _OpenModels(distributed.WorkerPlugin):
    """A Dask plugin that opens the models once on each worker, even one that joins later."""

    def __init__(self, options: Options | PackedOptions) -> None:
        self.name = f"stepper-{uuid.uuid4()}"
        self._options = options
        self._version = __version__

    def setup(self, worker: Any) -> None:
        self._folder = TemporaryDirectory(prefix="stepper-", dir=worker.local_directory)
        self._lock = threading.Lock()
        self._models: ModelFiles[Options] | None = None
        if isinstance(self._options, Options):
            # Ctrl-C reaches every process of the terminal, and is for the main one to act on.
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def teardown(self, worker: Any) -> None:
        self._folder.cleanup()

    def do(self, work: Work[Any], file: Path, packed: PackedFile | None) -> Any:
        """Do the work on one feed. Feeds run one at a time, since kernels use all the cores."""
        with self._lock, TemporaryDirectory(dir=self._folder.name) as folder:
            here = file if packed is None else packed.unpack(Path(folder))
            result = try_on_feed(work, self._open(), here)
        is_unread = isinstance(result, SkippedFeed)
        return SkippedFeed(result.reason.replace(str(here), str(file))) if is_unread else result

    def _open(self) -> ModelFiles[Options]:
        if self._version != __version__:
            raise StepperError(f"it has stepper {__version__}, and this is {self._version}.")
        if self._models is None:
            if isinstance(self._options, PackedOptions):
                self._options = self._options.unpack(Path(self._folder.name))
            self._models = ModelFiles(self._options)
            self._models.cache[Path] = Path(self._folder.name)
        return self._models


def _do_on_worker(plugin: str, work: Work[Any], file: Path, packed: PackedFile | None) -> Any:
    models = distributed.get_worker().plugins.get(plugin)
    if not isinstance(models, _OpenModels):
        raise StepperError("it did not receive the model.")
    return models.do(work, file, packed)


class Workers:
    """A connection to Dask's workers, on which the plugin that opens the models is registered."""

    def __init__(self, client: Any, plugin: str, *, shares_disk: bool) -> None:
        self._client = client
        self._plugin = plugin
        self._shares_disk = shares_disk
        #: How many there were when the scheduler was last asked.
        self.count = len(client.nthreads())
        self._counted_at = time.monotonic()

    def results(self, work: Work[Any], files: Sequence[Path]) -> Iterator[Any]:
        """What the work gives for each file, in order."""
        waiting: deque[Any] = deque()
        for file in files:
            waiting.append(self._submit(work, file))
            while len(waiting) > _FEEDS_PER_WORKER * max(self.count, 1):
                yield self._result(waiting.popleft())
        while waiting:
            yield self._result(waiting.popleft())

    def _submit(self, work: Work[Any], file: Path) -> Any:
        try:
            packed = None if self._shares_disk else PackedFile.of(file)
        except OSError as error:
            return SkippedFeed(f"Cannot read {file}: {error.strerror or error}.")
        # As a partial, so that Dask does not look into the arguments for tasks of its own.
        task = partial(_do_on_worker, self._plugin, work, file, packed)
        return self._client.submit(task, key=f"stepper-{uuid.uuid4().hex}")

    def _result(self, future: Any) -> Any:
        if isinstance(future, SkippedFeed):
            return future
        try:
            while True:
                if time.monotonic() - self._counted_at >= 1:
                    self.count, self._counted_at = len(self._client.nthreads()), time.monotonic()
                if future.done():
                    # With no timeout: one that ends while the result is on its way breaks Dask.
                    return future.result()
                time.sleep(_SECONDS_BETWEEN_POLLS)
        except distributed.KilledWorker:
            return SkippedFeed("Each worker that took it died.")
        except (StepperError, ImportError) as error:
            raise StepperError(f"A worker cannot do the work: {error}") from error
        except (distributed.CancelledError, OSError) as error:
            raise ConnectionAbortedError("the loss of the scheduler") from error
        except RuntimeError as error:
            # The scheduler unpickles each task, and wraps what goes wrong in that.
            if not isinstance(cause := error.__cause__, ImportError | AttributeError):
                raise
            raise StepperError(
                f"The scheduler needs stepper {__version__} too: {cause}."
            ) from error


@contextmanager
def started(models: ModelFiles[Options]) -> Iterator[Workers]:
    """Start or connect to the workers that `--jobs` or `--scheduler` asks for."""
    options, jobs = models.options, models.options.jobs
    is_local = jobs is not None
    with ExitStack() as undo:
        undo.enter_context(_quietly())
        with _ctrl_c_deferred() if is_local else nullcontext():
            address = undo.enter_context(_local_cluster(jobs)) if jobs else options.scheduler
            client = undo.enter_context(_client(address))
        plugin = _OpenModels(options if is_local else PackedOptions(models))
        undo.callback(_remove, client, plugin.name)
        try:
            client.register_plugin(plugin)
        except ImportError as error:
            raise StepperError(f"The cluster's workers need stepper installed: {error}.") from error
        yield Workers(client, plugin.name, shares_disk=is_local)


def _client(address: Any) -> Any:
    try:
        return distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StepperError(f"Cannot reach a Dask scheduler at {address}.") from error


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Defer Ctrl-C until the block ends, and block it in the processes that the block starts.

    Dask cannot close what has half started, and a worker would print a traceback.
    """
    presses = []
    with ExitStack() as undo:
        handler = signal.signal(signal.SIGINT, lambda *_: presses.append(True))
        undo.callback(signal.signal, signal.SIGINT, handler)
        if sys.platform != "win32":
            # Threads and processes inherit the mask, which starting this tracker would clear.
            resource_tracker.ensure_running()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield
    if presses:
        signal.raise_signal(signal.SIGINT)


def _remove(client: Any, plugin: str) -> None:
    # A worker that never had it, or a scheduler that has gone, has nothing to remove.
    with suppress(Exception):
        client.unregister_worker_plugin(plugin)


@contextmanager
def _local_cluster(jobs: int) -> Iterator[Any]:
    threads = os.environ.get("OMP_NUM_THREADS") or max(CPU_COUNT // jobs, 1)
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    environment = {f"distributed.nanny.pre-spawn-environ.{name}": threads for name in names}
    with (
        TemporaryDirectory(prefix="stepper-") as folder,
        dask.config.set(_LOCAL_SETTINGS | environment | {"temporary-directory": folder}),
        distributed.LocalCluster(
            n_workers=jobs,
            threads_per_worker=1,
            host="127.0.0.1",
            # A worker runs whatever it is sent, so other users of this machine must not reach it.
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL + 1,
        ) as cluster,
    ):
        yield cluster


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence Dask's logs and warnings, since stepper reports or handles those events itself."""
    with ExitStack() as undo, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module="distributed")
        yield
