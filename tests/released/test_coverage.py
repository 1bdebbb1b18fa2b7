"""Each flag and public name must be used in this folder, so that a later change cannot break it unseen."""

import ast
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


def test_every_name_is_used():
    assert set(mlgo.__all__) - {node.attr for node in nodes("test_python.py", ast.Attribute)} == set()
