import sys

import pytest
import torch

import zoo


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Work in an empty folder, and undo what loading a user's model adds to the import path."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_factory(path, returned, header=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"import torch\n{header}\ndef make():\n    return {returned}\n")
    return f"{path}:make"


@pytest.mark.parametrize(
    ("text", "name"), [("minilm", "minilm"), (" MiniLM ", "minilm"), ("ResNet 50", "resnet50")]
)
def test_names_ignore_case_and_spaces(text, name):
    assert zoo.resolve(text) == name


def test_model_from_a_file_is_put_in_eval_mode(folder):
    spec = write_factory(folder / "mes modèles" / "net.py", "torch.nn.Dropout(), (torch.ones(9),)")
    model = zoo.load(spec)
    assert torch.equal(model.run(model.module), torch.ones(9))


def test_model_from_a_package_takes_keywords(folder):
    write_factory(folder / "own_nets" / "net.py", "torch.add, [torch.ones(1)], {'other': 2}")
    model = zoo.load("own_nets.net:make")
    assert model.run(model.module).tolist() == [3]


def test_lone_tensor_is_one_argument(folder):
    model = zoo.load(write_factory(folder / "net.py", "torch.neg, torch.ones(2, 3)"))
    assert [arg.shape for arg in model.args] == [(2, 3)]


def test_file_imports_its_neighbours_and_keeps_off_stdout(folder, capsys):
    spec = write_factory(folder / "nets" / "zoo.py", "torch.neg, ()", "import noisy_neighbour")
    (folder / "nets" / "noisy_neighbour.py").write_text("print('hello')")
    zoo.load(spec)
    assert tuple(capsys.readouterr()) == ("", "hello\n")
    assert sys.modules["zoo"] is zoo


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet", "Did you mean 'resnet50'"),
        ("", "Choose from minilm"),
        ("net.py", "path/to/file.py:function"),
        ("net.py:", "not of the form"),
        (":make", "not of the form"),
        ("nets/net:make", "not of the form"),
        ("absent.py:make", "no file 'absent.py'"),
        ("absent_package.net:make", "no module 'absent_package.net'"),
        ("math:make", "no function 'make'"),
        ("math:pi", "no function 'pi'"),
    ],
)
def test_bad_spec(spec, message):
    with pytest.raises(zoo.ModelError, match=message):
        zoo.load(spec)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("torch.nn.ReLU()", "must return .* not this ReLU"),
        ("(torch.neg,)", "must return"),
        ("'net', ()", "model must be callable"),
        ("torch.neg, {}", "args must be a tuple"),
        ("torch.neg, (), []", "kwargs must be a dict"),
    ],
)
def test_bad_return_value(folder, returned, message):
    with pytest.raises(zoo.ModelError, match=message):
        zoo.load(write_factory(folder / "net.py", returned))


def test_missing_dependency_is_not_blamed_on_the_spec(folder):
    write_factory(folder / "needy_net.py", "None", "import absent_dependency")
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        zoo.load("needy_net:make")
