"""The incumbent: the file that is already at an output's path, and the model that it came from."""

from contextlib import suppress
from pathlib import Path

from mlgo.errors import MlgoError
from mlgo.options import MODEL
from mlgo.outputs import DEFAULT_OUTPUTS, DotMlgoFile, Output, output_at
from mlgo.trees.entry import Entry
from mlgo.trees.load import Chooser, TreeFile, load_trees
from mlgo.trees.model import read_model

START_ANEW = "give -o another name, or --fresh to replace the file with a new one"


def read_incumbent(output: Output) -> list[Entry]:
    """The entries of the file at `output`, if there is one. It is an error unless a model accounts for it.

    `output.model` becomes the place for the file's next model.
    """
    if output.model == MODEL and _is_the_other_defaults(output):
        output.model = output.own_model
    if not output.path.exists() or not (output.path.stat().st_size or output.model.exists()):
        return []
    try:
        model, entries = _model_of(output)
    except MlgoError as error:
        raise MlgoError(
            f"cannot add to {output.path}: {error}. Restore both, or make them again with `mlgo train` and "
            f"`mlgo export`. Otherwise, {START_ANEW}"
        ) from None
    if output.path.name in (path.name for path in DEFAULT_OUTPUTS):
        output.model = model
    return entries


def trees_at(path: Path) -> tuple[TreeFile, list[Entry]]:
    """The trees of a .mlgo file, a model or code, and the entries of their model if it is at hand."""
    if not isinstance(output := output_at(path), DotMlgoFile) and path.exists():
        try:
            entries = output.share_of(_model_of(output)[1])
        except MlgoError as error:
            raise MlgoError(f"{path} is code, which mlgo reads only through its model: {error}") from None
        return TreeFile(path, list(map(Chooser.of, entries)), is_model=True), entries
    file = load_trees(path)
    if file.is_model:
        return file, [chooser.facts for chooser in file.choosers if isinstance(chooser.facts, Entry)]
    # A file that has been edited still has the networks of its model.
    for model in _models_of(output):
        with suppress(MlgoError):
            entries = read_model(model)
            if found := output.made_from(entries):
                return file, found
            if model == output.model and {entry.ip for entry in entries} == set(file.ips):
                return file, entries
    return file, []


def output_of(model: Path) -> Output | None:
    """The file that was written from a model, if it is where `tune` would have put it."""
    paths = Path(str(model).removesuffix(f".{MODEL}")), *DEFAULT_OUTPUTS
    return next((output_at(path) for path in paths if _is_made_from(path, model)), None)


def _models_of(output: Output) -> list[Path]:
    """The models that a file may have come from: its own, or the one that `mlgo train` writes."""
    places = output.model, output.own_model, output.path.with_name(MODEL.name), MODEL
    return [path for path in dict.fromkeys(places) if path.exists()]


def _model_of(output: Output) -> tuple[Path, list[Entry]]:
    """The model from which the file was exported."""
    if not (models := _models_of(output)):
        raise MlgoError(f"it has lost its model, {output.model}")
    errors = []
    for model in models:
        try:
            if entries := output.made_from(read_model(model)):
                return model, entries
            errors.append(f"it differs from {model}, so one has been edited, or trained again with no export")
        except MlgoError as error:
            errors.append(str(error))
    raise MlgoError(errors[0])


def _is_the_other_defaults(output: Output) -> bool:
    """Whether `model.json` is taken: each output that has its default name uses it, if it can."""
    return any(_is_made_from(path, MODEL) for path in DEFAULT_OUTPUTS if path != output.path)


def _is_made_from(path: Path, model: Path) -> bool:
    with suppress(MlgoError, OSError):
        return path.exists() and bool(output_at(path).made_from(read_model(model)))
    return False
