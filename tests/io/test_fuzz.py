"""Property-based tests of the text readers and writers, with the `csv` module as the oracle."""

import csv
import io

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from calibrant.exceptions import DataFileError
from calibrant.io.formats import base

FUZZ_SETTINGS = settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
SPECIAL_CHARACTER_TEXT = st.text(',;\t|"\r\n xé0.\x1e\x1f', max_size=6)
BYTE_TOKENS = [b"p", b"y", b"p,y\n", b"y;p\r", b"0", b"1", b".5", b"0.5,1\n", b"%", b"NA", b"Total"]
BYTE_TOKENS += [bytes([byte]) for byte in b',;\t|"\r\n \0\xff\xe9{}[:']
BYTE_TOKENS += [b"\xef\xbb\xbf", b"\xff\xfe"]


@FUZZ_SETTINGS
@given(
    preamble_lines=st.lists(st.text(',;\t|" xé', max_size=8), max_size=3),
    rows=st.lists(
        st.tuples(
            SPECIAL_CHARACTER_TEXT, st.floats(0, 1), st.integers(0, 1), SPECIAL_CHARACTER_TEXT
        ),
        min_size=1,
    ),
    separator=st.sampled_from(",;\t|"),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    block_bytes=st.sampled_from([8, 34, 1 << 22]),
)
def test_csv_module_output_is_read_and_extended(
    workspace, monkeypatch, preamble_lines, rows, separator, line_terminator, quoting, block_bytes
):
    monkeypatch.setattr(base, "MAX_BLOCK_BYTES", block_bytes)

    def format_record(cells):
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=separator, quoting=quoting).writerow(cells)
        return buffer.getvalue().removesuffix("\r\n")

    preamble = "\ufeff" + "".join(line + line_terminator for line in preamble_lines)
    records = [format_record(cells) for cells in [("a", "p", "y", "b"), *rows]]
    content = preamble + line_terminator.join(records) + line_terminator
    assert workspace.read_rows(content) == [(p, y) for _, p, y, _ in rows]

    output = workspace.append_half_column(content).decode()
    table = list(csv.reader(io.StringIO(output.removeprefix(preamble), ""), delimiter=separator))
    assert [float(cells[-1]) for cells in table[1:]] == [p / 2 for _, p, _, _ in rows]
    output = output.removeprefix(preamble)
    for record in records:
        assert output.startswith(record + separator)
        output = output.removeprefix(record).split(line_terminator, 1)[1]
    assert not output


@settings(FUZZ_SETTINGS, max_examples=400)
@given(st.sampled_from([b"", b"p,y\n", b'{"p":1,"y":0}\n']), st.lists(st.sampled_from(BYTE_TOKENS)))
def test_arbitrary_bytes_are_read_or_raise_single_line_error(workspace, prefix, tokens):
    content = prefix + b"".join(tokens)
    try:
        output_bytes = iter(workspace.append_half_column(content))
        assert all(byte in output_bytes for byte in content)  # input is a subsequence of output
        assert workspace.read(content).row_count > 0
    except DataFileError as error:
        assert str(error).isprintable()
