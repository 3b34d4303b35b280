"""Reading and writing YAML, whose scalars follow version 1.2."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml

from graphnn.errors import ModelError
from graphnn.spec.document import Item, Scalar, Size

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}(?<!_)", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def parse_document(content: str | bytes, name: str, *, lines: bool = True) -> Item:
    """The tree of a YAML text. `1e-3` is a number and `no` is a word."""
    try:
        return _Parser(content, name, lines).document()
    except yaml.MarkedYAMLError as error:
        mark, start = error.problem_mark, error.context_mark
        where = f"{name}:{mark.line + 1}" if mark and lines else name
        message = f"{error.problem}"
        if "'\\t'" in message:
            message = "YAML allows no tab here. Use spaces"
        elif message.startswith("mapping values"):
            message += (
                ". Check the indentation, and that each key in this line and the one before has "
                "a plain space after its colon (a no-break space will not do)"
            )
        elif message.endswith("'<scalar>'") or "an alias" in (error.context or ""):
            message += ". Check the indentation, and put quotes around text with *, { or [ in it"
        elif start and mark and start.line != mark.line:
            message += f" ({error.context} from line {start.line + 1})"
        raise ModelError(f"{where}: {message}.") from error
    except yaml.reader.ReaderError as error:
        raise ModelError(
            f"{name}: this is not UTF-8 text ({error.reason} at position {error.position})."
        ) from error


def as_yaml(description: Mapping[str, object]) -> str:
    """The text of a model file."""
    return yaml.dump(description, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


class _Parser:
    """Builds the tree from PyYAML's events, so that no tag can ever construct an object."""

    def __init__(self, content: str | bytes, name: str, lines: bool) -> None:
        self._events: Iterator[Any] = yaml.parse(content, yaml.SafeLoader)
        self._name, self._lines = name, lines
        self._anchors: dict[str, Item] = {}
        self._size = Size()

    def document(self) -> Item:
        items = [
            self._item(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        filled = [item for item in items if item.value is not None]
        if len(filled) > 1:
            raise filled[1].error("", "a model file holds one YAML document. Remove the `---`.")
        return filled[0] if filled else Item(None, self._name)

    def _item(self, event: Any, depth: int) -> Item:
        where = f"{self._name}:{event.start_mark.line + 1}" if self._lines else self._name
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ModelError(f"{where}: no anchor &{event.anchor} ends before this alias.")
            self._size.add_tree(self._anchors[event.anchor], depth, where)
            return self._anchors[event.anchor]
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise ModelError(f"{where}: a model file is plain data, and may have no tag {tag}.")
        self._size.add(1, depth, where)
        if isinstance(event, yaml.MappingStartEvent):
            item = Item(self._mapping(depth + 1), where)
        elif isinstance(event, yaml.SequenceStartEvent):
            item = Item(list(self._children(depth + 1)), where)
        elif event.style or event.tag:
            item = Item(event.value, where)
        else:
            value = _scalar(event.value)
            item = Item(value, where, None if value is None else event.value)
        if event.anchor:
            self._anchors[event.anchor] = item
        return item

    def _children(self, depth: int) -> Iterator[Item]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._item(event, depth)

    def _mapping(self, depth: int) -> dict[str, Item]:
        entries: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        children = self._children(depth)
        for key, item in zip(children, children, strict=True):
            name = key.plain(as_text=True)
            if not isinstance(name, str):
                raise key.error("", "a key must be a name.")
            if name in entries:
                raise key.error(
                    "", f'"{name}" occurs twice. The first is at {entries[name].where}.'
                )
            if name != "<<":
                entries[name] = replace(item, where=key.where)
                continue
            for base in item.value if isinstance(item.value, list) else [item]:
                if not isinstance(base.value, dict):
                    raise key.error("", "`<<` merges only keys with values.")
                merged = base.value | merged
        return merged | entries


def _scalar(text: str) -> Scalar:
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only YAML 1.2 would take for a number, such as `1e3`."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][-+.\deE_]*$"), None)
