"""Reads YAML of bounded size. The bounds are checked on parser events, which expand nothing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from torch_kernels_common.files import StrPath

_MAX_BYTES = 2**20
_MAX_DEPTH = 32

# libyaml is many times faster, but PyYAML can be built without it.
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def read_yaml(path: StrPath) -> object:
    """The file's one document; None if it is empty.

    Raises:
        ValueError: The file is malformed or past a bound. The message names it.
    """
    with Path(path).open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MB")
    try:
        bounds = _Bounds(len(content))
        for event in yaml.parse(content, _Loader):
            bounds.visit(event)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{path}{line}: {problem}") from error
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16: {error.reason}") from error
    except ValueError as error:  # A scalar that only looks like a date or a number.
        raise ValueError(f"{path}: {error}") from error


@dataclass
class _Node:
    """A node as it would be with its aliases written out."""

    start: int = 0
    size: int | None = None  # None until the node ends
    depth: int = 0
    children: int = 0
    keys: set[str] | None = None  # None unless it is a mapping


@dataclass
class _Bounds:
    file_size: int
    added_by_aliases: int = 0
    open_nodes: list[_Node] = field(default_factory=list)
    anchors: dict[str, _Node] = field(default_factory=dict)

    def visit(self, event: Any) -> None:
        if isinstance(event, yaml.NodeEvent) and self.open_nodes:
            self._count_child(event)
        if isinstance(event, yaml.AliasEvent):
            self._follow(event)
        elif isinstance(event, yaml.NodeEvent):
            self._open(event)
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            node = self.open_nodes.pop()
            node.size = self._position(event.end_mark) - node.start
            self._nest(node, event)

    def _position(self, mark: Any) -> int:
        return int(mark.index) + self.added_by_aliases

    def _count_child(self, event: Any) -> None:
        parent = self.open_nodes[-1]
        if parent.keys is not None and parent.children % 2 == 0:
            if not isinstance(event, yaml.ScalarEvent):
                raise _refusal("a key must be a plain name", event)
            # PyYAML would silently keep the last.
            if event.value in parent.keys:
                raise _refusal(f"the key {event.value!r} appears twice", event)
            parent.keys.add(event.value)
        parent.children += 1

    def _open(self, event: Any) -> None:
        if event.tag is not None:
            raise _refusal(f"settings take no tags, but this has {event.tag!r}", event)
        is_mapping = isinstance(event, yaml.MappingStartEvent)
        node = _Node(self._position(event.start_mark), keys=set() if is_mapping else None)
        self._nest(node, event)
        self.open_nodes.append(node)
        if event.anchor is not None:
            self.anchors[event.anchor] = node

    def _follow(self, event: Any) -> None:
        node = self.anchors.get(event.anchor)
        if node is None:
            raise _refusal(f"the alias *{event.anchor} has no anchor before it", event)
        if node.size is None:
            raise _refusal(
                f"the alias *{event.anchor} is recursive: it is inside its anchor", event
            )
        self.added_by_aliases += node.size
        if self.file_size + self.added_by_aliases > _MAX_BYTES:
            raise _refusal("aliases expand the file past 1 MB", event)
        self._nest(node, event)

    def _nest(self, node: _Node, event: Any) -> None:
        if len(self.open_nodes) + node.depth > _MAX_DEPTH:
            raise _refusal(f"values are nested more than {_MAX_DEPTH} deep", event)
        if self.open_nodes:
            self.open_nodes[-1].depth = max(self.open_nodes[-1].depth, node.depth + 1)


def _refusal(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
