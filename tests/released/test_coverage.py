"""Whatever becomes public must be used in this folder, so that a later change cannot break it unseen."""

import ast
import inspect
from pathlib import Path

import pytest
import typer

import mlgo
from mlgo.cli.app import app

COMMANDS = typer.main.get_command(app).commands


def nodes(name, kind):
    tree = ast.parse(Path(__file__).with_name(name).read_text())
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_used(name):
    lines = (
        ast.unparse(node).removeprefix("f").strip("'\"").split()
        for node in nodes("test_commands.py", ast.Constant | ast.JoinedStr)
    )
    used = {word for words in lines if words[:2] == ["mlgo", name] for word in words}
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("-")}
    assert {name, *flags} - used == set()


@pytest.mark.parametrize("name", mlgo.__all__)
def test_every_name_and_argument_is_used(name):
    public = getattr(mlgo, name)
    members = {member for member in vars(public) if not member.startswith(("_", "set_fit_request"))}
    assert {name, *members} - {node.attr for node in nodes("test_python.py", ast.Attribute)} == set()

    functions = [getattr(public, member) for member in (*members, "__init__") if member in vars(public)]
    arguments = {
        parameter.name
        for function in (public, *functions)
        if inspect.isfunction(function) or inspect.ismethod(function)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name != "self"
    }
    assert arguments - {node.arg for node in nodes("test_python.py", ast.keyword)} == set()
