import numpy as np
import pytest

from graphnn import ModelError
from graphnn.spec.document import from_python, override, read_document
from graphnn.spec.yaml_text import parse_document


def parse(text):
    return parse_document(text, "m.yaml")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        (".5", 0.5),
        ("010", 10),
        ("1_000", 1000),
        ("on", "on"),
        ("no", "no"),
        ("True", True),
        ("~", None),
        ("'1e-3'", "1e-3"),
        ("!!str 3", "3"),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
    ],
)
def test_scalars_are_what_the_person_meant(text, value):
    found = parse(f"key: {text}").plain()["key"]
    assert (found, type(found)) == (value, type(value))


def test_aliases_and_merges():
    text = "a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}\nc: *base"
    assert parse(text).plain() == {
        k: {"x": 1, "y": y} for k, y in zip("abc", (2, 3, 2), strict=True)
    }


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", 'm.yaml:3: "a" occurs twice. The first is at m.yaml:1'),
        ("a: 1\nb: !!python/object/apply:os.getcwd []", "m.yaml:2: .* no tag !!python/object"),
        (BOMB, "at most 50,000 values"),
        ("a: &a [*a]", "m.yaml:1: no anchor &a"),
        ("[" * 5000, "at most 32 levels"),
        ("a:\n\t- b", "m.yaml:2: YAML allows no tab"),
        ("a:\xa01\nb: 2", "m.yaml:2: .* no-break space"),
        ("a: [1, 2\nb: 3", "m.yaml:2: .* from line 1"),
        ("a: 1\n---\na: 2", "m.yaml:3: .* one YAML document"),
        ("? [a]\n: 1", "a key must be a name"),
        (b"a: \xe9\n", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(text, message):
    with pytest.raises(ModelError, match=message):
        parse(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    path = tmp_path / "m.yaml"
    path.write_bytes("a: é\r\nb: 2\r\n".encode(encoding))
    assert read_document(path).plain() == {"a": "é", "b": 2}


def test_a_large_or_missing_file_is_refused(tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        read_document(tmp_path / "m.yaml")
    (tmp_path / "m.yaml").write_text("#" * 2**21)
    with pytest.raises(ModelError, match="at most 1,048,576 bytes"):
        read_document(tmp_path / "m.yaml")


def test_python_values_have_the_same_limits():
    assert from_python({"a": (np.int64(1), 2.5)}, "model").plain() == {"a": [1, 2.5]}
    loop = []
    loop.append(loop)
    with pytest.raises(ModelError, match="32 levels"):
        from_python(loop, "model")
    with pytest.raises(ModelError, match="not a builtin_function"):
        from_python({"a": print}, "model")


def test_overrides():
    document = parse("layers: [&a {size: 1}, *a, {name: top}]\ntrain: {schedule: newbob}")
    for setting in ["layers.2.size=5", "layers.top.from=[a, b]", "train.schedule.stop=1e-4"]:
        document = override(document, setting)
    assert document.plain() == {
        "layers": [{"size": 1}, {"size": 5}, {"name": "top", "from": ["a", "b"]}],
        "train": {"schedule": {"type": "newbob", "stop": 1e-4}},
    }
    with pytest.raises(ModelError, match="a number from 1 to 3"):
        override(document, "layers.0.size=1")
    with pytest.raises(ModelError, match="KEY=VALUE"):
        override(document, "epochs")
