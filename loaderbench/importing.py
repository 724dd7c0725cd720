"""Acting on a package such as torch once the user's code has imported it, and never before."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any


@contextmanager
def once_imported(package: str, call: Callable[[], None]) -> Iterator[None]:
    """Within `with`, call `call` right after the package is imported, or now if it has been."""
    if package in sys.modules:
        call()
        yield
        return

    def find(name: str, path: Any = None, target: Any = None) -> Any:
        """Find the package as the other finders do, and hook the execution of its module."""
        if name != package:
            return None
        others = (other for other in sys.meta_path if getattr(other, "find_spec", find) is not find)
        spec: Any = next(filter(None, (other.find_spec(name, path) for other in others)), None)
        if spec and spec.origin and spec.submodule_search_locations:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                call()

            spec.loader.exec_module = execute_and_call
        return spec

    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
