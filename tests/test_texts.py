import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from octavo import OctavoError, Recipe
from octavo.texts import documents, tokens

TOKENIZER = tiny.tokenizer()


def samples(*calib, **choices):
    chosen = tokens.calibration(Recipe(calib=calib, **choices), TOKENIZER, 10_000)
    return [TOKENIZER.decode(ids) for ids in chosen.tokens]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_scoring_text_shares_no_phrase_with_the_calibration_text():
    def phrases(path):
        texts = (d if isinstance(d, str) else " ".join(m["content"] for m in d) for d in documents.documents(path, 0))
        words = " ".join(texts).lower().split()
        return {tuple(words[at : at + 6]) for at in range(len(words) - 5)}

    assert len(phrases(documents.SCORING)) > 1000
    assert not phrases(documents.SCORING) & phrases(documents.CALIBRATION)


def test_records_of_each_kind(tmp_path):
    chat = {"messages": [{"role": "User ", "content": "three"}]}
    path = write(
        tmp_path / "a.jsonl",
        [{"id": 1, "Text": "one"}, "two", chat, {"text": " "}, {"text": None}, {"content": "x" * 99}],
    )
    assert samples(path, seq_len=20) == ["one", "two", "<s>user: three</s>", "x" * 20]


def test_running_text_is_cut_into_windows_and_none_is_lost(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghij\nklm")
    assert samples(tmp_path / "a.txt", seq_len=6) == ["abcdef", "ghij\nk", "lm"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL"])
def test_encodings_and_line_endings_change_nothing(tmp_path, encoding, name):
    text = '{"text": "café"}\n{"text": "海"}\n'
    (tmp_path / name).write_text(text, encoding="utf-8")
    expected = samples(tmp_path / name)
    (tmp_path / name).write_text(f"\n{text}\n", encoding=encoding, newline="\r\n")
    assert samples(tmp_path / name) == expected


def test_counts_and_seeds(tmp_path):
    a, b = (write(tmp_path / f"{name}.jsonl", [f"{name}{n}" for n in range(50)]) for name in "ab")
    chosen = samples(f"{a}:3", b, samples=10)
    assert [text[0] for text in chosen] == ["a"] * 3 + ["b"] * 7
    assert samples(f"{a}:3", b, samples=10) == chosen != samples(f"{a}:3", b, samples=10, seed=1)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9", "Save it as UTF-8"),
        ("a.txt", b"a\0b\0", "Save it as UTF-8"),
        ("a.csv", b"text\nhello", "neither plain text nor JSON Lines"),
        ("a.jsonl", b'"fine"\n{oops}', "Line 2 .* not JSON"),
        ("a.jsonl", b'{"label": 1}', "Line 1 .* no text"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "message without text"),
        ("a.jsonl", b"[" * 50_000, "not JSON"),
        ("a.jsonl", b"1" * 100_001, "over the limit"),
    ],
    ids=range(9),
)
def test_bad_files_name_the_cause(tmp_path, monkeypatch, name, data, message):
    monkeypatch.setattr(documents, "MAX_LINE", 100_000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(OctavoError, match=message):
        samples(tmp_path / name)


@given(texts=st.lists(st.text(min_size=1).map(lambda text: f"[{text}]"), min_size=1, max_size=5), escaped=st.booleans())
def test_any_text_survives_json_lines(tmp_path_factory, texts, escaped):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts), encoding="utf-8")
    assert list(documents.documents(path, 0)) == texts
