"""A config as layers of keys: YAML files and their bases, and then overrides."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from f2c import disk
from f2c.errors import UserError, suggestion

MAX_BYTES, MAX_DEPTH = 2**18, 16
_SHIPPED = Path(__file__).parent / "shipped"
_KINDS = {"head": "f2c", "optim": "sgd"}  # sections whose `name` decides what the other keys mean, with its default
BUDGETS = ("seconds", "images", "epochs")
_SHARE_A_MARGIN = {"f2c", "partial_fc"}
type Tree = dict[str, Any]
type Overrides = Sequence[str] | Mapping[str, Any]  # "key=value", or values by their keys


class _Layer(NamedTuple):
    keys: Tree
    shipped: bool = False


def shipped() -> list[str]:
    return sorted(path.stem for path in disk.matching(_SHIPPED, "*.yaml"))


def _values(node: yaml.Node | None, source: object) -> Any:
    """Scalars stay text, for the schema to type: YAML itself would read 1e-4 as a string and 0123 as 83."""
    if isinstance(node, yaml.SequenceNode):
        return [_values(item, source) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        tree: Tree = {}
        for key, value in node.value:
            if str(key.value) in tree:
                raise UserError(f"{source}, line {key.start_mark.line + 1}: '{key.value}' is given twice. Keep one.")
            tree[str(key.value)] = _values(value, source)
        return tree
    return None if node is None or node.tag.endswith(":null") else node.value


def _parse(text: bytes | str, source: object) -> Any:
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} is over {MAX_BYTES // 1024} KiB, too large for a config. Check the path.")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise UserError(f"{source} uses an alias or nests over {MAX_DEPTH} deep. Write its keys out plainly.")
        return _values(yaml.compose(text, yaml.SafeLoader), source)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").replace("\xa0", "<no-break space>").split())
        raise UserError(f"{source} is not valid YAML: {cause}. Correct it there.") from None


def _inherited(section: str, old: Tree, new: Tree, keep_margin: bool) -> Tree:
    """The keys of a section that still apply once the `new` ones are set."""
    if section == "train" and any(new.get(name) for name in BUDGETS):  # a new budget replaces the old one
        return {name: value for name, value in old.items() if name not in BUDGETS}
    if section not in _KINDS:
        return old
    was = str(old.get("name", _KINDS[section])).lower()
    now = str(new.get("name", was)).lower()
    if was == now:
        return old
    return {"margin": old["margin"]} if keep_margin and "margin" in old and {was, now} == _SHARE_A_MARGIN else {}


def _merge(base: Tree, change: Tree, keep_margin: bool = True) -> Tree:
    merged = dict(base)
    for key, value in change.items():
        old = merged.get(key)
        both_sections = isinstance(old, dict) and isinstance(value, dict)
        merged[key] = _merge(_inherited(key, merged[key], value, keep_margin), value) if both_sections else value
    return merged


def _read(source: str, folder: Path, children: tuple[Path, ...] = ()) -> list[_Layer]:
    """A config's bases, and then its own keys."""
    path = folder / source
    if not disk.is_file(path):
        if source not in shipped():
            raise UserError(f"{source} is neither a file nor a shipped config. {suggestion(source, shipped())}")
        path = _SHIPPED / f"{source}.yaml"
    if path.resolve() in children or len(children) > MAX_DEPTH:
        raise UserError(f"{path} is its own base, or has over {MAX_DEPTH} bases. Remove a `base` key.")
    with open(path, "rb") as file:
        tree = _parse(file.read(MAX_BYTES + 1), path) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a config. It needs lines of the form `key: value`.")
    base = tree.pop("base", None)
    bases = _read(str(base), path.parent, (*children, path.resolve())) if base else []
    return [*bases, _Layer(tree, shipped=path.resolve().parent == _SHIPPED.resolve())]


def _parse_override(item: str) -> tuple[str, Any]:
    key, equals, text = item.partition("=")
    if not equals or key.count(".") > MAX_DEPTH:
        raise UserError(f"'{item}' is not an override. Write key=value, as in train.batch_size=256.")
    return key.strip(), _parse(text, key) if text.startswith(("[", "{")) or text in ("", "null") else text


def _changes(overrides: Overrides) -> Tree:
    changes: Tree = {}
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        *sections, last = key.split(".")
        tree = changes
        for section in sections:
            if not isinstance(tree.get(section), dict):
                tree[section] = {}
            tree = tree[section]
        tree.update(_merge(tree, {last: copy.deepcopy(value)}) if isinstance(value, dict) else {last: value})
    return changes


def shipped_keys(name: str) -> Tree:
    return reduce(_merge, [layer.keys for layer in _read(name, _SHIPPED)])


def _layers(source: str, overrides: Overrides) -> list[_Layer]:
    return [_Layer({"out": f"runs/{Path(source).stem}"}), *_read(source, Path()), _Layer(_changes(overrides))]


def read_keys(source: str, overrides: Overrides = ()) -> Tree:
    """Overrides apply together, so their order does not matter."""
    return reduce(_merge, [layer.keys for layer in _layers(source, overrides)])


def _stated_in(layers: list[Tree], keys: Tree) -> Tree:
    """The part of `keys` that any of the `layers` mentions."""
    stated = {}
    for key, value in keys.items():
        if mentions := [layer[key] for layer in layers if isinstance(layer, dict) and key in layer]:
            stated[key] = _stated_in(mentions, value) if isinstance(value, dict) else value
    return stated


def users_keys(source: str, overrides: Overrides = ()) -> Tree:
    """The keys that the user has set, and not a shipped config, for the head that is in force."""
    layers = _layers(source, overrides)
    keys = reduce(partial(_merge, keep_margin=False), [layer.keys for layer in layers])
    return _stated_in([layer.keys for layer in layers if not layer.shipped], keys)


def read_keys_over(recorded: Tree, source: str, overrides: Overrides = ()) -> Tree:
    """Whatever the user has not set comes from the `recorded` keys, and not from shipped configs."""
    return _merge(recorded, users_keys(source, overrides))
