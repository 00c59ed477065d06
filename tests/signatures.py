"""Generate the typed signatures: python -m tests.signatures > wsitool/api/signatures.pyi

The keywords and their types come from `wsitool/options/`. Keywords that several commands share
become one `TypedDict`, from which those commands inherit.
"""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from inspect import get_annotations
from pathlib import Path
from types import UnionType
from typing import Literal, get_args, get_origin

import wsitool
from wsitool.options import commands
from wsitool.options.groups import PathArgument
from wsitool.options.parsing import collect_object_types, collect_options
from wsitool.options.spec import InMemoryTable

STUB_PATH = Path(wsitool.__file__).parent / "api/signatures.pyi"
COMMANDS = [command for command in commands.ALL if command.get_name() in wsitool.__all__]
HEADER = '''"""The signatures that type checkers and editors see for the functions of `wsitool`.

Generated from `wsitool/options/` by `python -m tests.signatures`. Do not edit.
"""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict, Unpack

import polars as pl

{imports}

class _PandasTable(Protocol):
    def itertuples(self) -> Any: ...

type _Path = str | PathLike[str]
type _Text = _Path | float  # a number is converted to text, as in `positive=1`
type _Table = pl.DataFrame | pl.LazyFrame | _PandasTable
type _OneOrMore[T] = T | Iterable[T]
type _Inputs = _Path | Iterable[_Path | Iterable[_Path]]  # a result iterates over its paths
'''
TYPE_NAMES = {
    str: "_Text",
    Path: "_Path",
    InMemoryTable: "_Table",
    Sequence[PathArgument]: "_Inputs",
    Mapping[str, object]: "Mapping[str, object] | _OneOrMore[str]",
}


def format_types(types):
    """Return the annotation of the values that `convert_value` accepts for an option of `types`."""
    sequences = [member for member in types if get_origin(member) is Sequence]
    names = []
    for member in sequences or types:
        if member in TYPE_NAMES:
            names.append(TYPE_NAMES[member])
        elif get_origin(member) is Sequence:
            names.append(f"_OneOrMore[{format_types(get_args(member))}]")
        elif get_origin(member) is Literal:
            names.append(f"Literal{json.dumps(get_args(member))}")
        else:
            names.append(member.__name__)
    return " | ".join(name for name in names if name != "_Text" or Path not in types)


def collect_keywords(command):
    """Return the annotation of each keyword of `command`."""
    object_types, annotations = collect_object_types(command), {}
    for keyword, option in collect_options(command).items():
        if option.spec.is_python_keyword:
            types = [*option.types, *filter(None, [object_types.get(keyword)])]
            annotations[keyword] = format_types(types) + " | None" * (option.default is None)
    return annotations | {
        name: object_type.__name__
        for name, object_type in object_types.items()
        if name not in annotations
    }


def collect_keyword_sets(command):
    """Map a `TypedDict` name to the keywords that a base class or group adds to `command`."""
    options, keyword_sets = collect_options(command), {}
    for keyword, annotation in collect_keywords(command).items():
        option = options.get(keyword)
        field = (option.group or option.field) if option else keyword
        if option and option.group and option.field != "path":
            base_class = next(base for base in command.__mro__ if field in get_annotations(base))
            names = [f"_{base_class.__name__.removesuffix('Options')}{field.title()}"]
        else:
            bases = (base for base in command.__mro__[1:-1] if field in base.__dataclass_fields__)
            names = [f"_{base.__name__}" for base in bases]
        for name in names:
            keyword_sets.setdefault(name, {})[keyword] = annotation
    return keyword_sets


def format_typed_dict(name, keywords, earlier_classes):
    """Format a `TypedDict` of `keywords`.

    Its bases are those `earlier_classes` whose keywords are disjoint subsets of `keywords`, chosen
    largest first.
    """
    remaining_keywords, bases = dict(keywords), []
    for base, base_keywords in sorted(earlier_classes.items(), key=lambda item: -len(item[1])):
        if base_keywords.items() <= remaining_keywords.items():
            bases.append(base)
            remaining_keywords = {
                key: value for key, value in remaining_keywords.items() if key not in base_keywords
            }
    body = "".join(f"\n    {key}: {value}" for key, value in remaining_keywords.items()) or " ..."
    return f"class {name}({', '.join(bases) or 'TypedDict'}, total=False):{body}"


def collect_shared_keyword_sets():
    """Return the distinct keyword sets that two or more commands contain, smallest first."""
    keyword_sets, use_counts = {}, Counter()
    for command in COMMANDS:
        for name, keywords in collect_keyword_sets(command).items():
            if keywords not in keyword_sets.values():
                keyword_sets[name] = keywords
    for keywords in map(collect_keywords, COMMANDS):
        use_counts.update(
            name for name in keyword_sets if keyword_sets[name].items() <= keywords.items()
        )
    names = sorted(keyword_sets, key=lambda name: len(keyword_sets[name]))
    return {name: keyword_sets[name] for name in names if use_counts[name] > 1}


def format_signatures():
    """Return the text of the stub, formatted by ruff."""
    definitions, classes, imported_types = [], {}, set()
    for name, keywords in collect_shared_keyword_sets().items():
        definitions.append(format_typed_dict(name, keywords, classes))
        classes[name] = keywords
    for command in COMMANDS:
        keywords, class_name = collect_keywords(command), f"_{command.__name__}Keywords"
        # Positional parameters have a default too, because `config` may supply them.
        positional_names = [field.name for field in fields(command) if not field.kw_only]
        parameters = [f"{name}: {keywords.pop(name)} = ..." for name in positional_names]
        parameters.append(f"**keywords: Unpack[{class_name}]")
        result = get_annotations(getattr(wsitool, command.get_name()))["return"]
        result_types = get_args(result) if isinstance(result, UnionType) else [result]
        imported_types |= {*result_types, *collect_object_types(command).values()}
        result_name = " | ".join(map(format_result_type, result_types))
        definitions.append(format_typed_dict(class_name, keywords, classes))
        definitions.append(
            f"def {command.get_name()}({', '.join(parameters)}) -> {result_name}:\n"
            f'    """{command.__doc__}"""'
        )
    imports = [
        f"from {imported.__module__} import {imported.__name__}"
        for imported in imported_types
        if imported.__module__.startswith("wsitool.")
    ]
    text = "\n\n".join([HEADER.format(imports="\n".join(imports)), *definitions])
    for arguments in ["check", "--select=I", "--fix", "--quiet"], ["format"]:
        ruff = sys.executable, "-m", "ruff", *arguments, "--stdin-filename", STUB_PATH
        text = subprocess.check_output(ruff, input=text, text=True, cwd=STUB_PATH.parents[2])
    return text


def format_result_type(result_type):
    if arguments := get_args(result_type):
        return f"{result_type.__name__}[{', '.join(map(format_result_type, arguments))}]"
    return result_type.__name__


if __name__ == "__main__":
    print(format_signatures(), end="")
