"""Describes all that a program can rely on. `python -m tests.support.public_surface` prints it, to pin a release."""

import dataclasses
import inspect
import json

import click

import kernelmark as km
from kernelmark import cli, compat
from tests.support.environment import RECORDINGS


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def functions():
    """The parameters of each public function, and of each method of the objects that they return."""
    found = {f"km.{name}": getattr(km, name) for name in km.__all__}
    found |= {
        f"compat.{name}": value
        for name, value in vars(compat).items()
        if not name.startswith("_") and getattr(value, "__module__", "").startswith(compat.__name__)
    }
    for title, value in {**_results(), "profile": km.profile()}.items():
        found |= {f"{title}.{name}": getattr(type(value), name, None) for name in _public_names(value)}
    return {name: parameters(value) if inspect.isfunction(value) else None for name, value in sorted(found.items())}


def attributes():
    """The paths of attributes that lead from a result to its data, such as `report.rows.sum_ns`."""
    found = set()

    def visit(path, value):
        found.add(path)
        if isinstance(value, list):
            for each in value[:3]:
                visit(path, each)
        elif dataclasses.is_dataclass(value) or hasattr(value, "to_dict"):
            for name in _public_names(value):
                visit(f"{path}.{name}", getattr(value, name))

    for title, value in _results().items():
        visit(title, value)
    return sorted(found)


def json_keys():
    found = set()

    def visit(path, value):
        found.add(path)
        if isinstance(value, list):
            for each in value:
                visit(path, each)
        elif isinstance(value, dict):
            for name, each in value.items():
                visit(f"{path}.{name}", each)

    for title, value in _results().items():
        if hasattr(value, "to_dict"):
            visit(title, value.to_dict())
    return sorted(found)


def flags():
    """For each command, each spelling of a flag with its choices and whether it takes a value."""
    context = click.Context(cli.group)
    return {
        name: {
            spelling: {"takes_value": not option.is_flag, "choices": sorted(getattr(option.type, "choices", ()))}
            for option in cli.group.get_command(context, name).params
            if isinstance(option, click.Option)
            for spelling in option.opts + option.secondary_opts
        }
        for name in cli.group.list_commands(context)
    }


def _public_names(value):
    return [name for name in dir(value) if not name.startswith("_")]


def _results():
    def files(*names):
        return [[RECORDINGS / f"{name}.{kind}.json.gz" for name in names] for kind in ("trace", "labels")]

    names = "branches_12", "branches_40", "nccl_rank0"
    small, large, collective = map(km.load, *files(*names))
    return {
        "result": small,
        "report": large.report(),
        "report_with_collectives": collective.report(),
        "ranks": km.report_ranks(*files("nccl_rank0", "nccl_rank1"), jobs=1),
    }


if __name__ == "__main__":
    surface = {"functions": functions(), "attributes": attributes(), "json_keys": json_keys(), "flags": flags()}
    print(json.dumps(surface, indent=1))
