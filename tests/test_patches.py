import importlib
import sys

import pytest

from stepper.patches import Patch, around, patched


class Base:
    def double(self, x):
        return 2 * x


class Derived(Base):
    pass


def add(amount, original, *args):
    return original(*args) + amount


def test_an_inherited_method_is_patched_in_one_class_and_then_inherited_again():
    with patched([Patch(Derived, "double", around(add), "")], 100):
        assert (Derived().double(3), Base().double(3)) == (106, 6)
        assert Derived.double.__name__ == "double"
    assert "double" not in vars(Derived)


def test_no_patch_stays_if_one_cannot_be_applied():
    table = [Patch(Base, name, around(add), "") for name in ("double", "renamed")]
    with pytest.raises(AttributeError), patched(table, 100):
        pass
    assert Base().double(3) == 6


def test_a_module_is_patched_only_if_it_is_imported_within_the_block(tmp_path, monkeypatch):
    names = "imported_within", "imported_after"
    for name in names:
        (tmp_path / f"{name}.py").write_text("def one(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    with patched([Patch(name, "one", around(add), "") for name in names], 100):
        assert sys.modules.keys().isdisjoint(names)
        assert importlib.import_module(names[0]).one() == 101
    assert [importlib.import_module(name).one() for name in names] == [1, 1]
