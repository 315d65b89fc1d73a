"""HTML, PDF and Word files in a corpus."""

import asyncio
import gzip
import sys
import zipfile

import pytest

from srr1_jax.data import fingerprint, read_passages
from srr1_jax.errors import UserError

PAGE = """<!doctype html><meta charset="{}"><title>Café &amp; bar</title><style>p {{color: red}}</style>
<p>It opens at <b>nine</b>, see <a href="http://example.test/hours">the hours</a>.<img src="a.png" alt="">
<script>alert(1)</script><table><tr><td>Crème</td><td>4 €</td></tr></table>"""


def write_pdf(path, text):
    stream = f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET" if text else ""
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R "
        "/Resources << /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >> >>",
        f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
    ]
    content, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(content):010} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    path.write_text(f"{content}{table}trailer\n<< /Size 5 /Root 1 0 R >>\nstartxref\n{len(content)}\n%%EOF\n")


def write_docx(path, text, cell):
    paragraph, space = "<w:p><w:r><w:t>{}</w:t></w:r></w:p>", "http://schemas.openxmlformats.org"
    body = f"{paragraph.format(text)}<w:tbl><w:tr><w:tc>{paragraph.format(cell)}</w:tc></w:tr></w:tbl>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("[Content_Types].xml", f'<Types xmlns="{space}/package/2006/content-types"/>')
        archive.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{space}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>',
        )


def read(source):
    return {passage.title: " ".join(passage.text.split()) for passage in read_passages(str(source), 100)}


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1252"])
def test_a_page_gives_its_title_and_its_visible_text(tmp_path, encoding):
    (tmp_path / "page.HTM.gz").write_bytes(gzip.compress(PAGE.format(encoding).encode(encoding)))
    assert read(tmp_path) == {"Café & bar": "It opens at nine, see the hours. Crème 4 €"}


def test_a_folder_of_all_kinds_is_read_even_inside_an_event_loop(tmp_path, capsys):
    write_pdf(tmp_path / "fire_drill.pdf", "Meet at gate 7.")
    write_pdf(tmp_path / "scan.pdf", "")
    write_docx(tmp_path / "leave.docx", "Ask Zoë first.", "25 days")
    (tmp_path / "~$leave.docx").write_bytes(b"\0")
    (tmp_path / "notes.md").write_text("Plain.")

    async def as_in_a_notebook():
        return read(tmp_path)

    expected = {"fire drill": "Meet at gate 7.", "leave": "Ask Zoë first. 25 days", "notes": "Plain."}
    assert asyncio.run(as_in_a_notebook()) == expected
    assert "left out 1 row(s) or file(s) without text" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["broken.pdf", "broken.docx"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"not that")
    with pytest.raises(UserError, match=name):
        read(tmp_path)


def test_without_the_extra_one_line_names_it_and_an_index_is_still_found(tmp_path, monkeypatch):
    (folder := tmp_path / "a").mkdir()
    (folder / "notes.md").write_text("Plain.")
    released = fingerprint(str(folder), format=1)
    write_pdf(folder / "one.pdf", "One.")
    monkeypatch.setitem(sys.modules, "xberg", None)
    with pytest.raises(UserError, match=r"one.pdf needs the documents extra"):
        read(folder)
    assert fingerprint(str(folder), format=1) == released != fingerprint(str(folder))
    before, folder = fingerprint(str(folder)), folder.rename(tmp_path / "b")
    assert fingerprint(str(folder)) == before
    (folder / "one.pdf").rename(folder / "other.pdf")  # its title
    assert fingerprint(str(folder)) != before
