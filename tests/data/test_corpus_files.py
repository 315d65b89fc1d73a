import json
import random
import time
import tracemalloc

import pytest

from srr1_jax.data import json_rows, read_passages
from srr1_jax.data.chunking import chunk
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError

PARIS = Passage("Paris", "A city. In France.")


@pytest.fixture
def read(tmp_path):
    def read(*records, words=100):
        (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, records)))
        return list(read_passages(str(tmp_path / "c.jsonl"), words))

    return read


@pytest.mark.parametrize(
    ("record", "title"),
    [
        ({"_id": "d1", "Title": "Paris", "text": PARIS.text}, "Paris"),
        ({"title": 1984, "text": ["A city.", " In France."]}, "1984"),
        ({"contents": f'"Paris"\n{PARIS.text}'}, "Paris"),
        ({"contents": f'"The ""Light"""\n{PARIS.text}'}, 'The "Light"'),
        ({"contents": f"Paris Inc.\n{PARIS.text}"}, "Paris Inc."),
        ({"contents": PARIS.text}, ""),
        ({"title": "Paris", "contents": f"Paris\n{PARIS.text}"}, "Paris"),
    ],
)
def test_corpus_layouts_give_the_same_text(read, record, title):
    assert read(record) == [Passage(title, PARIS.text)]


def test_a_first_line_of_prose_is_not_a_title(read):
    text = "word " * 20 + "end.\nMore."
    assert read({"contents": text}) == [Passage("", text)]


def test_a_row_broken_over_two_lines_is_not_read_as_two_passages(tmp_path):
    (tmp_path / "psgs.tsv").write_text("id\ttext\ttitle\n1\tA city\non the Seine.\tParis\n")
    with pytest.raises(UserError, match="line 2: the row ends before its title"):
        list(read_passages(str(tmp_path / "psgs.tsv"), 100))


def test_dpr_tsv(tmp_path):
    (tmp_path / "psgs.tsv").write_text('id\ttext\ttitle\n1\t"Called ""Lutetia"", once"\tParis\n')
    assert list(read_passages(str(tmp_path / "psgs.tsv"), 100)) == [
        Passage("Paris", 'Called "Lutetia", once')
    ]


@pytest.mark.parametrize(
    "carried",
    [
        {"paragraphs": [{"idx": 0, "title": "Paris", "paragraph_text": PARIS.text}]},
        {"context": [["Paris", ["A city.", " In France."]]]},
        {"context": [["Paris", ["A city.", "In France."]]]},
        {"context": {"title": ["Paris"], "sentences": [["A city.", " In France."]]}},
        {"metadata": {"context": {"title": ["Paris"], "content": [["A city.", "In France."]]}}},
        {
            "metadata": {
                "question_decomposition": [{"support_paragraph": {"title": "Paris", "text": PARIS.text}}]
            }
        },
        {"golden_context": [f"Paris\n{PARIS.text}"]},
        {"title": "Paris", "context": PARIS.text},
    ],
)
def test_questions_serve_their_paragraphs_once(read, carried):
    assert read({"question": "One?"} | carried, {"question": "Two?"} | carried) == [PARIS]


def test_questions_without_paragraphs_ask_for_a_corpus(read):
    with pytest.raises(UserError, match=r"set retriever\.corpus"):
        read({"question": "Q?", "answer": "A"})


def test_empty_text_is_counted_and_missing_text_refused(read, capsys):
    assert read({"title": "Stub", "text": " "}, {"title": "Paris", "text": PARIS.text}) == [PARIS]
    assert "left out 1 row" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"line 2: no text.*'words'"):
        read({"text": "Fine."}, {"words": "Lost."})


def test_a_passage_past_the_limit_is_refused(read):
    with pytest.raises(UserError, match=r"line 1: .*limit of 1,000,000"):
        read({"text": "x" * 1_000_001})


def test_a_folder_of_documents_and_shards(tmp_path, capsys):
    contents = {
        "b/shard.jsonl": '{"title": "Shard", "text": "Four."}',
        "a_note.txt": "\ufeffOne.\r\n",
        "b/page.md": "\n# Heading\n\nThree.\n",
        "b/front.md": '---\ntitle: "Front"\n---\nTwo.',
        "questions.csv": "question,answer\nQ?,A\n",
        "scan.png": "PNG",
        ".git/notes.txt": "Hidden.",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    passages = [(passage.title, passage.text.split()[-1]) for passage in read_passages(str(tmp_path), 100)]
    assert passages == [("a note", "One."), ("Front", "Two."), ("Heading", "Three."), ("Shard", "Four.")]
    notices = capsys.readouterr().err
    assert "scan.png" in notices and "1 question(s) without paragraphs" in notices


def test_strays_and_links_in_a_folder_are_counted(tmp_path, capsys):
    root = tmp_path / "a,b[0]"
    (root / "sub").mkdir(parents=True)
    (root / "sub/one.md").write_text("One.")
    (root / "metadata.json").write_text('{"authors": ["Jane Doe"], "tags": ["cars"]}')
    (root / "budget.csv").write_text("year,sum\n1960,3\n")
    (root / "gone.md").symlink_to("absent.md")
    for name, target in {"up": "..", "here": ".", "out": "../.."}.items():
        (root / "sub" / name).symlink_to(target)
    (tmp_path / "outside.md").write_text("Outside.")
    for source in (root, root / "**/*.md", root / "s*"):
        assert list(read_passages(str(source), 100)) == [Passage("one", "One.")]
    notices = capsys.readouterr().err
    assert "2 file(s) without passages" in notices and "gone.md" in notices


def test_a_damaged_shard_is_no_stray(tmp_path):
    (tmp_path / "0.jsonl").write_text('{"text": "One."}')
    (tmp_path / "1.jsonl").write_text('{"text": "Tw')
    with pytest.raises(UserError, match=r"1\.jsonl, line 1: not valid JSON"):
        list(read_passages(str(tmp_path), 100))


@pytest.mark.parametrize(
    ("content", "title", "text"),
    [
        ("---\ntitle: 007\ndraft: no\n---\n# Plot\nText.", "007", "# Plot\nText."),
        ("---\ntitle: >\n  Long\n  name\n---\n# Long name\nText.", "Long name", "Text."),
        ("---\ntitle: Tesla: a history\n---\nText.", "Tesla: a history", "Text."),
        ("---\ndate: 1960\n---\n# Plot\nText.", "Plot", "Text."),
        ("---\n---\n# Plot\nText.", "Plot", "Text."),
        ("---\nProse.\n---\nText.", "page", "---\nProse.\n---\nText."),
    ],
)
def test_front_matter_gives_the_title_and_leaves_the_text(tmp_path, content, title, text):
    (tmp_path / "page.md").write_text(content)
    assert list(read_passages(str(tmp_path), 100)) == [Passage(title, text)]


@pytest.mark.parametrize(("opening", "title"), [("", "index"), ("# Overview\n", "Overview")])
def test_folders_tell_namesakes_apart(tmp_path, opening, title):
    for make, heading in {"tesla": opening, "ford": opening, "fiat": "# Fiat\n"}.items():
        (tmp_path / "cars" / make).mkdir(parents=True)
        (tmp_path / "cars" / make / "index.md").write_text(f"{heading}It makes cars.")
    assert [p.title for p in read_passages(str(tmp_path), 100)] == ["Fiat", f"ford/{title}", f"tesla/{title}"]


@pytest.mark.parametrize(
    ("name", "content", "title"),
    [
        ("titled.csv", "Content\ntitle,text\nParis,A city.\n", "Paris"),
        ("row_like_a_header.csv", "title,text\nContent,A city.\n", "Content"),
        ("prose_like_a_header.tsv", "title\ttext\nParis\tSee, text, body, or, A city.\n", "Paris"),
        ("spaces.md", "--- \ntitle: Paris \n--- \nA city.", "Paris"),
        ("overlined.rst", "=====\nParis\n=====\n\nA city.", "Paris"),
    ],
)
def test_headers_and_headings_as_people_type_them(tmp_path, name, content, title):
    (tmp_path / name).write_text(content)
    (passage,) = read_passages(str(tmp_path / name), 100)
    assert passage.title == title and passage.text.endswith("A city.")


def test_a_wide_header_or_a_long_indent_takes_linear_time(tmp_path):
    (tmp_path / "wide.csv").write_text(",".join(["text", *map(str, range(50_000))]) + "\nOne.")
    (tmp_path / "indented.md").write_text(" " * 100_000 + "Two.")
    started = time.process_time()
    assert len(list(read_passages(str(tmp_path), 100))) == 2
    assert time.process_time() - started < 3  # by the square, each takes over 10 s


def test_an_article_is_cut_at_sentence_ends_and_keeps_its_title(read):
    sentences = ["Word " * (length - 1) + "end." for length in (38, 44, 38)]
    assert read({"title": "T", "text": "\n".join(sentences)}, words=40) == [
        Passage("T", s) for s in sentences
    ]


def test_chunks_keep_every_word_and_stay_near_the_size():
    draw = random.Random(0)
    for _ in range(2000):
        size = draw.randint(10, 60)
        words = draw.choices(["a", "Bb", "Cc.", "ü?", "語"], k=draw.randint(1, 6 * size))
        text = "".join(word + draw.choice([" ", " ", "\n\n", "\t", "\xa0"]) for word in words).strip()
        pieces = chunk(text, size)
        assert [word for piece in pieces for word in piece.split()] == words
        if len(words) <= 1.5 * size:
            assert pieces == [text]
        else:
            assert all(size / 2 <= len(piece.split()) <= 1.5 * size for piece in pieces)


@pytest.mark.parametrize("name", ["c.jsonl", "c.json", "c.csv"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", 10_000)
    texts = [f"{number} " + "x" * 2000 for number in range(1000)]
    records = [json.dumps({"text": text}) for text in texts]
    forms = {
        "c.jsonl": "\n".join(records),
        "c.json": f"[{','.join(records)}]",
        "c.csv": "\n".join(["text", *texts]),
    }
    (tmp_path / name).write_text(forms[name])
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_passages(str(tmp_path / name), 100)) == 1000
        assert tracemalloc.get_traced_memory()[1] < len(forms[name]) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("sentence", "end"),
    [
        ("长江是中国最长的河流，全长6300公里。", "。"),
        ("富士山は日本で一番高いマウンテンです。", "。"),
        ("กรุงเทพเป็นเมืองหลวงของประเทศไทย ", "ไทย"),
    ],
)
def test_text_without_spaces_is_cut_at_its_sentences(sentence, end):
    pieces = chunk(sentence * 400, 100)
    assert "".join(pieces).replace(" ", "") == sentence.strip() * 400
    assert all(100 < len(piece) < 800 and piece.endswith(end) for piece in pieces)
