"""Rules of the code's layout that no linter knows."""

import ast
import re
from collections import Counter
from pathlib import Path

import torch
import transformers

import fp4kit

ROOT = Path(fp4kit.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")
}
HOOKS = {
    *("plugin/hub/private.py", "plugin/layers/hooks.py", "cli/server/hooks.py"),
    *("plugin/generate/hooks.py", "plugin/generate/request.py"),
}


def foreign_names(tree):
    """Attributes of anything but `self`, and strings, which `getattr` may take."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr
        elif isinstance(node, ast.Constant):
            yield node.value


def test_private_names_of_transformers_stay_in_the_hooks():
    home = Path(transformers.__file__).parent
    files = ("modeling_utils.py", "configuration_utils.py", "generation/utils.py")
    files += ("generation/candidate_generator.py", "integrations/peft.py")
    text = "".join((home / file).read_text() for file in files)
    private = set(re.findall(r"(?:\.|def |class )(_[a-zA-Z]\w+)", text)) - {"_replace"}
    private -= {*dir(torch.nn.Module()), *dir(torch.Tensor)}
    found = {name: private & set(foreign_names(tree)) for name, tree in TREES.items()}
    assert found["plugin/generate/request.py"]
    assert not {name: each for name, each in found.items() if each and name not in HOOKS}


def test_nothing_looks_up_the_stack_or_is_mocked():
    pattern = re.compile(r"_getframe|currentframe|inspect\.stack|walk_stack|f_back|\bmock\b")
    assert not [name for name, tree in TREES.items() if pattern.search(ast.unparse(tree))]


def test_a_class_name_means_one_thing():
    nodes = (
        node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    counts = Counter(node.name for node in nodes if not node.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []
