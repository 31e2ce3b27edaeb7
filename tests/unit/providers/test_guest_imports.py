import ast
import subprocess
import sys

from sandkeeper_server.providers import guest_bundle, guest_imports


def test_a_launcher_has_imported_all_that_the_guest_imports_inside_functions():
    wanted = set()
    for source in guest_bundle.sources().values():
        for function in ast.walk(ast.parse(source)):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                for node in ast.walk(function):
                    if isinstance(node, ast.Import):
                        wanted.update(alias.name for alias in node.names)
                    elif isinstance(node, ast.ImportFrom):
                        wanted.add(node.module)
    program = "import sys; list(map(__import__, sys.argv[1:])); print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", program, *guest_imports.all_modules()], text=True)

    assert "gzip" in wanted
    assert wanted <= set(loaded.split())
