import ast
import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import totalvi as tv

PACKAGE_DIRECTORY = Path(tv.__file__).parent


def test_scvi_imports_exclude_private_names_and_totalvi():
    trees = [
        ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE_DIRECTORY.rglob("*.py")
    ]
    names = [
        f"{node.module}.{alias.name}"
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("scvi")
        for alias in node.names
    ]
    assert names
    assert [name for name in names if "TOTALV" in name or "._" in name] == []


def get_documented_names():
    api_page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    return re.findall(r"^   totalvi\.(\S+)$", api_page, re.MULTILINE)


def test_public_functions_are_documented_with_examples():
    documented_names = get_documented_names()
    assert [name for name in documented_names if ">>>" not in attrgetter(name)(tv).__doc__] == []
    for package in ("io", "pp", "tl", "pl", "metrics", "datasets"):
        names = {f"{package}.{name}" for name in getattr(tv, package).__all__ if name.islower()}
        assert names <= set(documented_names)


def test_public_functions_document_every_parameter_and_their_result():
    for name in ["TOTALVI", *get_documented_names()]:
        function = attrgetter(name)(tv)
        text, signature = inspect.getdoc(function), inspect.signature(function)
        section = re.split(r"\n\w+\n---", text.partition("Parameters\n----------\n")[2])[0]
        described = re.findall(r"\w+", " ".join(re.findall(r"^\S.*", section, re.MULTILINE)))
        assert set(described) == set(signature.parameters) - {"self"}, name
        assert signature.return_annotation is None or "\nReturns\n" in text, name


def test_help_and_simulation_do_not_load_torch():
    program = (
        "import sys, totalvi.cli; totalvi.cli._parser.create_parser();"
        "assert 'anndata' not in sys.modules;"
        "totalvi.datasets.simulate(9, 9, 2); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
