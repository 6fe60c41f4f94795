"""The one way in which stepper changes another library's functions, and changes them back.

Each importer lists its patches in a table, and holds them in place with `patched`:

    PATCHES = [Patch(torch.autograd, "backward", around(_backward), "find the losses")]

    with patched(PATCHES):
        ...
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import wrapt


class Patch(NamedTuple):
    """One attribute of a library that stepper replaces."""

    #: A class or a module. A module that is given by name is patched if and when it is imported.
    owner: Any
    #: The attribute, which may be a path such as `File.__init__`.
    name: str
    #: Takes the `context` of `patched` and then the original, and returns the replacement.
    wrap: Callable[..., Any]
    #: What stepper needs it for, in a few words, such as "find where a step ends".
    why: str


@contextmanager
def patched(patches: Iterable[Patch], *context: Any) -> Iterator[None]:
    """Keep patches in place for a `with` block. If one cannot be applied, none stays.

    `context` goes first to each `wrap`, so that a table can name methods of the object that
    does the watching.
    """
    is_active = True

    def apply(patch: Patch, owner: Any) -> None:
        # An import hook cannot be taken back, so it may be called after the block.
        if not is_active:
            return
        parent, name, original = wrapt.resolve_path(owner, patch.name)
        is_inherited = isinstance(parent, type) and name not in vars(parent)
        setattr(parent, name, patch.wrap(*context, original))
        undo.callback(
            partial(delattr, parent, name)
            if is_inherited
            else partial(setattr, parent, name, original)
        )

    with ExitStack() as undo:
        try:
            for patch in patches:
                if isinstance(patch.owner, str):
                    wrapt.register_post_import_hook(partial(apply, patch), patch.owner)
                else:
                    apply(patch, patch.owner)
            yield
        finally:
            is_active = False


def around(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A `wrap` that turns each call into `hook(*context, original, *args, **kwargs)`.

    The replacement is a plain function, and no proxy, so that compilers can trace through it.
    """

    def wrap(*context_and_original: Any) -> Callable[..., Any]:
        @wraps(context_and_original[-1])
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(*context_and_original, *args, **kwargs)

        return wrapper

    return wrap


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object's attribute another value for a `with` block. It is not for functions."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
