from dataclasses import replace

import pytest

from loaderbench.project.library import ChosenLibrary, choose


@pytest.fixture(scope="module")
def opened():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADERBENCH_SIZE", "smoke")
        with ChosenLibrary().gate() as gate:
            yield gate


@pytest.fixture
def gate(opened, clone):
    return replace(opened, repository=choose(clone))


@pytest.fixture
def chosen_clone(home, clone):
    choose(clone).save(home)
    return clone


@pytest.fixture
def edit(clone):
    """Replaces text that occurs once in a module of the library, or with no `old` appends it."""

    def run(module, old, new):
        file = clone / f"refanto/{module}.py"
        text = file.read_text()
        assert not old or text.count(old) == 1
        file.write_text(text.replace(old, new) if old else f"{text}\n{new}\n")

    return run
