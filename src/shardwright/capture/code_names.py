"""The names that a function's bytecode can look up."""

import dis
import re
import types
from functools import cache
from typing import NamedTuple

_NAMED_LOOKUPS = frozenset({"getattr", "hasattr", "setattr"})
# These access attributes or globals whose names need not appear in the code.
_REFLECTION = frozenset(
    {"vars", "globals", "dir", "eval", "exec", "__dict__", "__getattribute__"}
    | {"attrgetter", "methodcaller", "asdict", "astuple", "getmembers"}
)
_GLOBAL_OPCODES = frozenset(x for x in dis.hasname if re.search("_GLOBAL|_NAME", dis.opname[x]))
# The opcodes of `(variable.a.b, "name")`, with or without a third argument of one opcode.
_CONSTANT_NAME_ARGUMENTS = re.compile(
    r"(PUSH_NULL )?LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_\w+ )?(PRE)?CALL"
)


class CodeNames(NamedTuple):
    """The identifiers in a code object and in those nested in it."""

    names: frozenset[str]  # of globals and attributes
    strings: frozenset[str]  # constants, which `getattr` or `__getitem__` may use as names


@cache
def get_code_names(code: types.CodeType) -> CodeNames:
    names, strings, constants = set(code.co_names), set[str](), list(code.co_consts)
    for constant in constants:
        if isinstance(constant, types.CodeType):
            nested = get_code_names(constant)
            names |= nested.names
            strings |= nested.strings
        elif isinstance(constant, (tuple, frozenset)):
            constants += constant
        elif isinstance(constant, str) and constant.isidentifier():
            strings.add(constant)
        elif isinstance(constant, str):  # `"{0.a.b}".format(x)` reads attributes
            names.update(re.findall(r"\.(\w+)", "".join(re.findall(r"{[^{}]*}", constant))))
    return CodeNames(frozenset(names), frozenset(strings))


class GlobalNames(NamedTuple):
    """What a code object and those nested in it look up, other than attributes."""

    variables: frozenset[str]
    imports: frozenset[tuple[str, int]]  # a module's name, and the number of dots before it


@cache
def get_global_names(code: types.CodeType) -> GlobalNames:
    variables, imports = set[str](), set[tuple[str, int]]()
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, from_list = (x.argval for x in instructions[index - 2 : index])
            imports.add((instruction.argval, level))
            if from_list is None:  # `import a.b` binds `a`
                imports.add((instruction.argval.partition(".")[0], level))
        elif instruction.opcode in _GLOBAL_OPCODES:
            variables.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            nested = get_global_names(constant)
            variables |= nested.variables
            imports |= nested.imports
    return GlobalNames(frozenset(variables), frozenset(imports))


def list_imported_modules(code: types.CodeType, package: str) -> list[str]:
    """Returns the absolute names of the modules that `code`, which is in `package`, imports."""
    return [
        f"{package.rsplit('.', level - 1)[0]}.{name}".rstrip(".") if level else name
        for name, level in get_global_names(code).imports
    ]


def uses_named_lookups(code: types.CodeType) -> bool:
    return not get_code_names(code).names.isdisjoint(_NAMED_LOOKUPS | _REFLECTION)


@cache
def computes_attribute_names(code: types.CodeType) -> bool:
    """Returns whether `code` may access an attribute whose name is not one of its constants."""
    if not _REFLECTION.isdisjoint(code.co_names):
        return True
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in _NAMED_LOOKUPS:
            opnames = " ".join(x.opname for x in instructions[index + 1 :])
            if not _CONSTANT_NAME_ARGUMENTS.match(opnames):
                return True
    nested = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return any(map(computes_attribute_names, nested))
