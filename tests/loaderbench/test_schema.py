import codecs
import json
import re

import pytest

from loaderbench import extras, schema
from loaderbench.errors import UserError
from loaderbench.folders import SUITE
from loaderbench.gate.suites.configuration import Configuration
from loaderbench.project.library import CHOICE, chosen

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
    (home / CHOICE).write_text('\ufeff{"version": "1", "path": null,\n"with": ["einops"]}')
    assert chosen().added == ("einops",)
    (home / CHOICE).write_text('{"version": 1, "path": null, "With": ["einops"]}')
    with pytest.raises(UserError, match="Did you mean with"):
        chosen()
    (home / CHOICE).write_text('{"version": 1, // mine\n"path": null}')
    with pytest.raises(UserError, match="line 1.*no comments"):
        chosen()


def arrays(depth):
    return "[" * (depth - 1) + "]" * (depth - 1)


def anchors(depth):
    return "a1: &a1 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1, depth))


NESTED = {
    "json": (json.loads, lambda depth: f'{{"a": {arrays(depth)}}}'),
    "yaml": (schema.parse_yaml, lambda depth: f"a: {arrays(depth)}"),
    "toml": (schema.parse_toml, lambda depth: f"a = {arrays(depth)}"),
    "toml's dotted keys": (schema.parse_toml, lambda depth: ".".join("a" * depth) + " = 1"),
    "yaml's anchors": (schema.parse_yaml, lambda depth: anchors(min(depth, 100))),
}


@pytest.mark.parametrize(("parse", "text"), NESTED.values(), ids=NESTED)
def test_every_format_has_the_same_limit_of_nesting(tmp_path, parse, text):
    file = tmp_path / "deep"
    file.write_text(text(50))
    assert schema.load(file, parse)
    for depth, words in (51, "is nested over 50 levels"), (2000, "nest"):
        file.write_text(text(depth))
        with pytest.raises(UserError, match=f"/deep.* {words}"):
            schema.load(file, parse)


def test_a_suites_extras_are_held_to_that_limit(tmp_path):
    (tmp_path / extras.FILE).write_text(f"a = {arrays(2000)}")
    with pytest.raises(UserError, match="loaderbench.toml is nested over 50 levels"):
        extras.read(tmp_path)


def test_what_is_unexpected_in_another_programs_file_stays_with_a_note(tmp_path):
    content, notes = {"sise": 1, "b": {"c": "x"}, "d": "on"}, []
    found = schema.check_with_notes(Outer, content | {"Size": 2}, "f", notes)
    assert found == {"sise": 1, "b": {"c": "x"}, "d": True, "Size": 2}
    assert notes == [
        "f: b.c is 'x'. Write a finite number, such as 8, 0.5 or 1e3.",
        "f: unknown key Size. Did you mean size?",
    ]
    with pytest.raises(UserError, match="b.c is 'x'"):
        schema.check_with_notes(Outer, content, "f", [], needed=["c"])
    with pytest.raises(UserError, match="b is 3, with no keys"):
        schema.check_with_notes(Outer, {"b": 3}, "f", [])
