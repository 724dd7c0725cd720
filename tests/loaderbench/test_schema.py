import codecs
import json
import re

import pytest

from harness.errors import UserError
from harness.folders import SUITE
from loaderbench import schema
from loaderbench.gate.suites.configuration import Configuration
from loaderbench.project.library import FILE, chosen

SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, save):
    file = tmp_path / "fichier é"
    file.write_bytes(save("# é\nname: café  # why\nrate: 8\n"))
    assert schema.load(file, schema.parse_yaml) == {"name": "café", "rate": 8}
    file.write_bytes(save('{"name": "café",\n"list": [1]}'))
    assert schema.load(file, json.loads) == {"name": "café", "list": [1]}
    file.write_bytes(save((SUITE / "asv.conf.json").read_text()))
    if save is SAVED["utf-16"]:
        with pytest.raises(UserError, match="asv cannot read.*UTF-8"):
            Configuration.read(file)
    else:
        assert Configuration.read(file).is_ours


class Inner(schema.Section):
    c: schema.Number | None = None


class Outer(schema.Section):
    size: schema.Count | None = None
    b: Inner | None = None
    d: schema.Flag | None = None


def test_numbers_and_flags_in_quotes_are_converted(tmp_path):
    content = {"size": "1e3", "b": {"c": "0.5"}, "d": "False", "own": "7"}
    found = schema.check(Outer, content, tmp_path)
    assert repr(found) == repr({"size": 1000, "b": {"c": 0.5}, "d": False, "own": "7"})


@pytest.mark.parametrize("value", ["1,5", "nan", 1.5, 0, True, [2]])
def test_a_value_that_is_no_count_is_named(tmp_path, value):
    with pytest.raises(UserError, match=re.escape(f"size is {value!r}. Write a")):
        schema.check(Outer, {"size": value}, tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"a: 1\n\tb: 2", "line 2"), (b"", "no keys"), (b"a: caf\xe9\n", "Save it as UTF-8")],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, data, cause):
    (tmp_path / "x.yml").write_bytes(data)
    with pytest.raises(UserError, match=f"x.yml.*{cause}"):
        schema.load(tmp_path / "x.yml", schema.parse_yaml)


def test_the_choice_of_library_may_be_edited(home):
    (home / FILE).write_text('\ufeff{"version": "1", "path": null,\n"with": ["einops"]}')
    assert chosen().added == ("einops",)
    (home / FILE).write_text('{"version": 1, "path": null, "With": ["einops"]}')
    with pytest.raises(UserError, match="Did you mean with"):
        chosen()
    (home / FILE).write_text('{"version": 1, // mine\n"path": null}')
    with pytest.raises(UserError, match="line 1.*no comments"):
        chosen()
