"""A page as a tree that can be searched, and the models that several tests share."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, {name: value or "" for name, value in attrs})
        if tag in ("meta", "br"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


def text(element):
    return " ".join(" ".join(element.itertext()).split())


def part(page, name):
    return page.find(f".//*[@id='{name}']")


def having(element, kind):
    return [each for each in element.iter() if kind in each.get("class", "").split()]


def boxes(page):
    """What each box of the drawing says under its name, by that name."""
    lines = ([text(each) for each in box.iter("text")] for box in having(page, "box"))
    return {name: rest for name, *rest in lines}


def numbers(page):
    return [text(each) for each in having(page, "number")]


def save(source, path="model.onnx", names=(), **weights):
    """Writes an ONNX model from its text, and gives its first nodes these names."""
    from tests.onnx_support import model, onnx

    proto = model(source, **weights)
    for node, name in zip(proto.graph.node, names, strict=False):
        node.name = name
    onnx.save(proto, path)
    return path


def feeds(path="x.npz", **values):
    np.savez(path, **{name: np.asarray(value, np.float32) for name, value in values.items()})
    return path


LOG = """g (float[4] x) => (float[4] y) {
    shifted = Add (x, x)
    logged = Log (shifted)
    a = Neg (logged)
    b = Abs (a)
    y = Relu (b)
}"""
