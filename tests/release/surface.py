"""Every public name with its signature. `python -m tests.release.surface` prints the list."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import click

import rl_transport.compat
from rl_transport._tools.cli import main

MODULES = ["rl_transport", "rl_transport.gym", "rl_transport.torch", "rl_transport.aio"]
MODULES += [
    f"rl_transport.compat.{module.name}"
    for module in pkgutil.iter_modules(rl_transport.compat.__path__)
    if not module.name.startswith("_")
]


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters)).replace("<stored setting>", "...")
    return re.sub(r"[0-9a-f]{8}-[0-9a-f-]{27}", "<random>", text)


def _is_ours(cls):
    return cls.__module__.startswith("rl_transport")


def _class_lines(name, cls):
    if issubclass(cls, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in cls.__bases__)}"
    else:
        yield name + (signature(cls.__init__) if inspect.isfunction(cls.__init__) else "")
    members = {member for base in cls.__mro__ if _is_ours(base) for member in vars(base)}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    for member in sorted(members - {field.name for field in fields}):
        if not member.startswith("_"):
            found = getattr(cls, member)
            yield f"{name}.{member}{signature(found) if inspect.isroutine(found) else ''}"


def module_lines(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        found = getattr(module, name)
        if inspect.isclass(found):
            yield from _class_lines(name, found)
        else:
            yield name + (signature(found) if inspect.isroutine(found) else "")


def lines():
    for module in MODULES:
        yield from (f"{module}: {line}" for line in module_lines(module))
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            is_option = isinstance(parameter, click.Option)
            spelling = "/".join(parameter.opts) if is_option else parameter.name
            yield f"rl-transport {name}: {spelling}"


if __name__ == "__main__":
    print("\n".join(lines()))
