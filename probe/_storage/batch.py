"""Any batch as JSON and plain arrays, and back. No code is stored, imported or run."""

from __future__ import annotations

import collections
import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np


@dataclasses.dataclass
class Composite:
    """What only its own library can put together again, such as a ragged tensor."""

    kind: str
    spec: Any
    parts: list[Any]


@dataclasses.dataclass(eq=False)
class Record:
    """An instance of a class of the user's, such as a named tuple or a dataclass."""

    module: str
    name: str
    fields: dict[str, Any]
    form: str


_COLLECTIONS: dict[str, Any] = {"set": set, "frozenset": frozenset, "deque": collections.deque}
_MAPPINGS = (dict, collections.OrderedDict)
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


def as_record(item: Any, is_data: Callable[[dict[str, Any]], bool]) -> Record | None:
    """An object of an ordinary class is one only if its attributes are data, unlike a model's."""
    kind = type(item)
    if issubclass(kind, dict | collections.UserDict) and kind not in _MAPPINGS:
        own = {k: v for k, v in _attributes(item).items() if k != "data" or k in item}
        parts = {"items": dict(item), "attributes": own}
        return Record(kind.__module__, kind.__qualname__, parts, "mapping")
    if isinstance(item, enum.Enum):
        form, names = "enum", ["name", "value"]
    elif isinstance(item, tuple) and hasattr(item, "_fields"):
        form, names = "tuple", list(item._fields)
    elif dataclasses.is_dataclass(kind):
        form, names = "object", [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        form, names = "object", [field.name for field in kind.__attrs_attrs__]
    elif kind is types.SimpleNamespace or (_is_plain(kind) and is_data(_attributes(item))):
        form, names = "object", list(_attributes(item))
    else:
        return None
    fields = {name: getattr(item, name, None) for name in names}
    return Record(kind.__module__, kind.__qualname__, fields, form)


def _is_plain(kind: type) -> bool:
    """Whether one can be made, and dropped, with none of its code running."""
    bases = (object, *_MAPPINGS, collections.defaultdict)
    return any(kind.__new__ is base.__new__ for base in bases) and not hasattr(kind, "__del__")


def _attributes(item: Any) -> dict[str, Any]:
    return getattr(item, "__dict__", {})


def mapped(item: Any, convert: Callable[[Any], Any]) -> Any:
    """A container, with `convert` applied to what it holds. NotImplemented for anything else."""
    if isinstance(item, Record):
        return dataclasses.replace(item, fields=convert(item.fields))
    if isinstance(item, Mapping):
        kind = collections.OrderedDict if isinstance(item, collections.OrderedDict) else dict
        return kind((convert(key), convert(value)) for key, value in item.items())
    for plain in (list, tuple, *_COLLECTIONS.values()):
        if isinstance(item, plain):
            return plain(map(convert, item))
    return NotImplemented


def built(item: Any, composite: Callable[[Composite], Any]) -> Any:
    """With each `Record` and `Composite` made into what it stands for."""
    if isinstance(item, Composite):
        return composite(item)
    if hasattr(item, "_fields"):  # from a file of the first version
        return item
    found = mapped(item, lambda part: built(part, composite))
    if isinstance(found, Record):
        return instance(_loaded_class(found), found)
    return item if found is NotImplemented else found


def _loaded_class(record: Record) -> type:
    """`NoneType` if the process has not imported it."""
    kind: Any = sys.modules.get(record.module)
    for name in record.name.split("."):
        kind = vars(kind).get(name) if isinstance(kind, type | types.ModuleType) else None
    return kind if isinstance(kind, type) else types.NoneType


def instance(kind: Any, record: Record) -> Any:
    """Of that class if it fits, and else of a standard one with the same fields."""
    fields = record.fields
    if record.form == "enum":
        members = kind.__members__ if issubclass(kind, enum.Enum) else {}
        return members.get(fields["name"], fields["value"])
    if record.form == "tuple":
        if getattr(kind, "_fields", None) != tuple(fields):
            return _named_tuple(record.name.rpartition(".")[2], fields, fields.values())
        return tuple.__new__(kind, fields.values())
    if record.form == "mapping":
        return _mapping(kind, **fields)
    return _with_attributes(kind, fields) if _is_plain(kind) else types.SimpleNamespace(**fields)


def _with_attributes(kind: Any, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _mapping(kind: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if not (_is_plain(kind) and issubclass(kind, dict | collections.UserDict)):
        return items
    if issubclass(kind, collections.UserDict):
        return _with_attributes(kind, attributes | {"data": items})
    made = _with_attributes(kind, attributes)
    base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
    for key, value in items.items():
        base.__setitem__(made, key, value)
    return made


def _named_tuple(name: str, fields: Any, items: Any) -> Any:
    return collections.namedtuple(name, fields, rename=True)(*items)


def describe(item: Any, arrays: list[np.ndarray]) -> Any:
    """As JSON, which refers by number to what it adds to `arrays`."""

    def each(items: Any) -> list[Any]:
        return [describe(part, arrays) for part in items]

    if isinstance(item, np.ndarray):
        return _describe_array(item, arrays)
    if isinstance(item, np.generic):
        return {"scalar": _describe_array(np.asarray(item), arrays)}
    if isinstance(item, bytes | bytearray):
        name = "bytes" if isinstance(item, bytes) else "bytearray"
        return {name: _describe_array(np.frombuffer(item, np.uint8), arrays)}
    if isinstance(item, complex):
        return {"complex": [item.real, item.imag]}
    if isinstance(item, Composite):
        return {"composite": each([item.kind, item.spec, item.parts])}
    if isinstance(item, Record):
        return {"record": each([item.module, item.name, item.fields, item.form])}
    if isinstance(item, Mapping):
        is_ordered = isinstance(item, collections.OrderedDict)
        return {"dict": list(map(each, item.items())), "ordered": is_ordered}
    if isinstance(item, tuple):
        return {"tuple": each(item), "fields": None}
    if type(item).__name__ in _COLLECTIONS:
        return {type(item).__name__: each(item)}
    return each(item) if isinstance(item, list) else item


def _describe_array(array: np.ndarray, arrays: list[np.ndarray]) -> Any:
    if array.dtype == object or array.dtype.kind == "T":  # NumPy would pickle these
        items, shape = array.ravel().tolist(), list(array.shape)
        if not all(type(item) is bytes for item in items):
            return {"objects": describe(items, arrays), "shape": shape}
        lengths = np.array(list(map(len, items)), np.int64).reshape(shape)
        return {"strings": describe([b"".join(items), lengths], arrays)}
    is_foreign = hasattr(ml_dtypes, array.dtype.name)  # NumPy's format has no bfloat16
    arrays.append(array.view(f"u{array.itemsize}") if is_foreign else array)
    return {"array": len(arrays) - 1, "dtype": array.dtype.name}


def rebuild(item: Any, array: Callable[[int], np.ndarray]) -> Any:
    def one(part: Any) -> Any:
        return rebuild(part, array)

    if not isinstance(item, dict):
        return list(map(one, item)) if isinstance(item, list) else item
    if "array" in item:
        found, name = array(item["array"]), item["dtype"]
        if name == "object":  # the first version padded its strings
            return found.astype(object)
        return found.view(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else found
    if "dict" in item:
        return (collections.OrderedDict if item.get("ordered") else dict)(one(item["dict"]))
    if "tuple" in item:
        items, fields = one(item["tuple"]), item["fields"]
        return _named_tuple(item["name"], fields, items) if fields else tuple(items)
    if "objects" in item:
        return _object_array(one(item["objects"]), item["shape"])
    ((tag, inner),) = item.items()
    content = one(inner)
    if tag == "strings":
        data, lengths = content
        ends = np.cumsum(lengths).tolist()
        return _object_array(
            [data[a:b] for a, b in zip([0, *ends], ends, strict=False)], lengths.shape
        )
    if tag == "scalar":
        return content[()]
    if tag in _BYTES:
        return _BYTES[tag](content.data)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    return {"complex": complex, "composite": Composite, "record": Record}[tag](*content)


def _object_array(items: list[Any], shape: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)
